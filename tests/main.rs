//! Black-box tests of the real binary: real daemons, processes, QUIC and disk.

mod accuracy;
mod ailments;
mod cgroups;
mod cluster;
mod commands;
mod corrections;
mod daemon;
mod examples;
mod failover;
mod files;
mod gpus;
mod harness;
mod isolation;
mod job_files;
mod losses;
mod metrics;
mod namespaces;
mod operations;
mod partitions;
mod processes;
mod security;
mod sharing;
mod simulate;
mod stored;
mod why;
