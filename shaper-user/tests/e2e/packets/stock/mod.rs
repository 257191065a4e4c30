//! Those that only a VM may run.

mod cgroups;
mod tunnels;
