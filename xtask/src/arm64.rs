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
    let script = format!(
        "set -ex
apt-get install -qq --yes {deb} 2>&1 | grep -v 'files list file'
id shaper
shaper demo
dpkg --purge shaper 2>/dev/null
test ! -e /usr/bin/shaper
rpm --install --force-debian {base} {rpm}
shaper doctor
rpm --erase --force-debian shaper
test ! -e /usr/bin/shaper
{tests} --ignored --color=never --test-threads=1 races::"
    );
    vm::run_tests(sh, &[(Kernel::Arm64, script)])
}
