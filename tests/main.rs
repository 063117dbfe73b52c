//! Black-box tests of the real binary: real daemons, processes, QUIC and disk.

mod cluster;
mod commands;
mod faults;
mod files;
mod gangs;
mod harness;
mod http;
mod jobs;
mod pipelines;
mod python;
mod scheduling;
mod slurm;
mod software;
