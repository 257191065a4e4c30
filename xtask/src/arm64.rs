//! Installs the arm64 packages on an emulated arm64 machine, and runs the demo and the races there.

use anyhow::Result;
use xshell::Shell;

use crate::{
    arch::Arch,
    dist::{self, rpm},
    musl,
    outcome::Outcome,
    vm::{self, Kernel},
};

pub fn check(sh: &Shell) -> Result<Outcome> {
    let (packages, scratch) = (dist::build(sh, Arch::Arm64)?, sh.create_temp_dir()?);
    let tests = musl::decision_tests(sh, Arch::Arm64)?;
    let base = rpm::build_base(sh, scratch.path())?;
    let [deb, rpm, base, tests] =
        [packages.deb, packages.rpm, base, tests].map(|path| vm::on_the_host(&path));
    // dpkg warns of each package of the guest, since it has unpacked none of them itself.
    let script = format!(
        "quietly() {{ $@ >/run/said 2>&1 || {{ cat /run/said; exit 1; }}; }}
set -ex
quietly apt-get install --yes {deb}
id shaper
shaper demo
quietly apt-get purge --yes shaper
test ! -e /usr/bin/shaper
rpm --install {base} {rpm}
shaper doctor
rpm --erase shaper
test ! -e /usr/bin/shaper
{tests} --ignored --color=never --test-threads=1 races::"
    );
    vm::run_tests(sh, &[(Kernel::Arm64, script)])
}
