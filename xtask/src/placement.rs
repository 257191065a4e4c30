//! Which task runs a test on which kernel. The test's path decides.

use crate::vm::Kernel;

/// These depend on the kernel's version or modules too, and have no `kernel::` in their path.
const ALSO_IN_VMS: &[&str] = &[
    "changes::the_hook_can_change_live",
    "devices::an_interface_is_limited_when_it_comes",
    "devices::neighbours::",
    "devices::neighbours_keep_running",
    "devices::where_xdp_is_refused",
    "life_cycle::a_stop_leaves_the_host",
    "life_cycle::a_user_with_three_capabilities",
    "life_cycle::the_next_daemon_takes_over",
    "life_cycle::with_no_way_to_pin",
    "traffic::a_flood_gets_its_limit",
];

/// These pass on this machine's kernel in `test`, and take the emulator too long to repeat there.
const IN_VMS_FOR_A_RELEASE: &[&str] = &["packets::"];

/// Debian's kernels are known to differ in these, so `test` runs them on both.
const IN_BOTH_VMS: &[&str] = &[
    "bytecode::",
    "devices::kernel::nothing_that_is_set_on_a_device",
    "host::netlink::",
    "stock::bypass::two_virtio_cards",
    "stock::neighbours::",
    "traffic::the_demo_checks_itself",
];

/// `test` leaves these to `release-check`. Each takes a build of its own or a minute of CPU.
const ONLY_FOR_A_RELEASE: &[&str] =
    &["fleet::shares::tests::native_a_thousand_nodes", "upgrade::first_release::"];

/// All the starts of names in these lists.
pub fn listed() -> Vec<&'static str> {
    [ALSO_IN_VMS, IN_VMS_FOR_A_RELEASE, IN_BOTH_VMS, ONLY_FOR_A_RELEASE].concat()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    ThisKernel,
    Vm(Kernel),
}

/// The tasks of xtask that run tests.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Test,
    ReleaseCheck,
}

impl Place {
    /// The task that runs `test` here, if any does. The stage `service` runs those under `systemd::`.
    pub fn task_of(self, test: &str) -> Option<Task> {
        let is_under = |module| test.split("::").any(|it| it == module);
        let is_in = |list: &[&str]| list.iter().any(|start| test.starts_with(start));
        let is_repeat = match self {
            _ if is_under("systemd") => return None,
            Self::ThisKernel if is_under("stock") => return None,
            Self::ThisKernel => false,
            Self::Vm(_) if is_in(IN_BOTH_VMS) => false,
            Self::Vm(kernel) if is_under("stock") => kernel != Kernel::V6_12,
            // These run on this machine's kernel too, and the oldest one differs most from that.
            Self::Vm(kernel) if is_under("kernel") || is_in(ALSO_IN_VMS) => kernel != Kernel::V6_1,
            Self::Vm(_) if is_in(IN_VMS_FOR_A_RELEASE) => true,
            Self::Vm(_) => return None,
        };
        Some(if is_repeat || is_in(ONLY_FOR_A_RELEASE) { Task::ReleaseCheck } else { Task::Test })
    }
}
