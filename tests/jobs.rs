//! What a job file means, and what happens to the processes of its tasks.

mod cgroups;
mod encodings;
mod isolation;
mod job_files;
mod one_liners;
mod processes;
mod resume;
mod services;
mod stdin;
mod terminal;
