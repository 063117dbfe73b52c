//! Black-box tests of the real binary: real daemons, processes, QUIC and disk.

mod ailments;
mod cluster;
mod commands;
mod corrections;
mod daemon;
mod examples;
mod failover;
mod files;
mod harness;
mod job_files;
mod losses;
mod namespaces;
mod operations;
mod partitions;
mod processes;
mod security;
mod simulate;
mod stored;
