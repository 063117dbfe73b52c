//! Black-box tests of the real binary: real daemons, processes, QUIC and disk.

mod cluster;
mod commands;
mod corrections;
mod daemon;
mod examples;
mod files;
mod harness;
mod job_files;
mod namespaces;
mod processes;
mod security;
mod simulate;
