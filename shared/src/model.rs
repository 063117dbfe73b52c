//! Plain values that every part uses: ids, time, resources, files and the wait-time matrix.

pub mod directory;
pub mod estimate;
pub mod fields;
pub mod files;
pub mod ids;
pub mod matrix;
pub mod mentions;
pub mod named;
pub mod program;
pub mod ranges;
pub mod readable;
pub mod resources;
pub mod sharing;
pub mod term;
pub mod time;
pub mod timeline;
