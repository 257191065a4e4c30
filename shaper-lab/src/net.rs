//! Network namespaces, and processes in them.

use std::{
    ffi::OsStr,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    process::{self, Child, Command, Output, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use nix::{
    sched::{CloneFlags, setns},
    sys::{prctl::set_pdeathsig, signal::Signal},
};

pub struct Namespace {
    pub name: String,
    file: File,
}

/// A process that is killed when this is dropped, or when the thread that started it dies.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: `prctl` may be called between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[track_caller]
pub fn stdout_of(output: Output) -> String {
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success(), "{}: {stderr}{stdout}", output.status);
    stdout
}

impl Namespace {
    pub fn create() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("shaper-lab-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        stdout_of(Command::new("ip").args(["netns", "add", &name]).output().unwrap());
        Self { file: File::open(format!("/run/netns/{name}")).unwrap(), name }
    }

    /// The process enters only the network namespace, and keeps our mounts.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, file) = (Command::new(program), self.file.try_clone().unwrap());
        // SAFETY: `setns` may be called between fork and exec.
        unsafe { command.pre_exec(move || Ok(setns(&file, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs a command whose words are parted by spaces, and gives its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        stdout_of(self.command(words.next().unwrap()).args(words).output().unwrap())
    }

    /// Runs commands of `ip` that are parted by semicolons.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        self.batch(&["ip"], commands);
    }

    /// The same for `tc`.
    #[track_caller]
    /// Makes a device send at this speed, with a queue of half a second.
    pub fn slow_down(&self, device: &str, mbit: f64) {
        // 1 ms, so that a timer that is late costs no throughput.
        let burst = (mbit * 125.0).max(3100.0);
        self.tc(&format!(
            "qdisc replace dev {device} root tbf rate {mbit:.3}mbit burst {burst:.0} latency 500ms"
        ));
    }

    pub fn tc(&self, commands: &str) {
        self.batch(&["tc"], commands);
    }

    #[track_caller]
    pub(crate) fn batch(&self, words: &[&str], commands: &str) {
        let mut child = self
            .command(words[0])
            .args(&words[1..])
            .args(["-batch", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let written = child.stdin.take().unwrap().write_all(commands.replace(';', "\n").as_bytes());
        stdout_of(child.wait_with_output().unwrap());
        written.unwrap();
    }

    /// Sockets that `work` opens stay in the namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let entered = || {
            setns(&self.file, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }

    /// Makes a veth from `device` here to `eth0` in `peer`, with an IPv4 address at each end.
    pub fn link(&self, device: &str, address: &str, peer: &Self, peers_address: &str) {
        self.ip(&format!("link add {device} type veth peer name eth0 netns {}", peer.name));
        let ends = [(self, device, address, peers_address), (peer, "eth0", peers_address, address)];
        for (host, device, own, other) in ends {
            host.ip(&format!(
                "link set {device} addrgenmode none; link set {device} up;
                 address add {own} peer {other} dev {device}"
            ));
        }
        ends.iter().for_each(|(host, device, ..)| host.wait_until_up(device));
    }

    /// The kernel gives a device its queue a moment after its carrier comes up.
    pub(crate) fn wait_until_up(&self, device: &str) {
        crate::wait_until("the device is up", || {
            self.run(&format!("ip -brief link show {device}")).contains(" UP ")
        });
    }

    /// A veth hands each frame to the CPU that sent it, and one CPU can overtake another.
    pub fn receive_in_order(&self) {
        self.receive_on("eth0", 0);
    }

    /// `cpu` is taken modulo 32, the width of one word of the kernel's mask.
    pub(crate) fn receive_on(&self, device: &str, cpu: usize) {
        let mask = 1u32 << (cpu % 32);
        let steer = format!(
            "for queue in /sys/class/net/{device}/queues/rx-*; do echo {mask:x} >$queue/rps_cpus; done"
        );
        stdout_of(
            Command::new("ip")
                .args(["netns", "exec", &self.name, "sh", "-ec", &steer])
                .output()
                .unwrap(),
        );
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        self.within(|| {
            std::fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value).unwrap()
        });
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        Command::new("ip").args(["netns", "delete", &self.name]).status().ok();
    }
}

/// Two hosts, each with an `eth0` to the other. The sender's addresses end in 1 and the receiver's
/// in 2, within 192.0.2.0/24 and 2001:db8::/64.
pub struct Pair {
    pub sender: Namespace,
    pub receiver: Namespace,
}

impl Pair {
    pub fn create() -> Self {
        let pair = Self { sender: Namespace::create(), receiver: Namespace::create() };
        pair.connect("");
        pair
    }

    /// Makes the veth. `options` are for both ends.
    pub fn connect(&self, options: &str) {
        self.sender.ip(&format!(
            "link add eth0 {options} type veth peer name eth0 {options} netns {}",
            self.receiver.name
        ));
        self.set_up();
    }

    /// Gives each `eth0` its addresses, and sets it up.
    pub fn set_up(&self) {
        for (host, own, other) in [(&self.sender, 1, 2), (&self.receiver, 2, 1)] {
            // Or MLD repeats its report up to a second later, among the packets that a test counts.
            host.sysctl("net.ipv6.conf.eth0.mldv2_unsolicited_report_interval", "1");
            host.ip(&format!(
                "link set lo up; link set eth0 address 02:00:00:00:00:0{own} addrgenmode none; link set eth0 up;
                 address add 192.0.2.{own}/24 dev eth0; address add 2001:db8::{own}/64 dev eth0 nodad"
            ));
            host.ip(&format!(
                "neighbour add 192.0.2.{other} lladdr 02:00:00:00:00:0{other} dev eth0;
                 neighbour add 2001:db8::{other} lladdr 02:00:00:00:00:0{other} dev eth0"
            ));
        }
        [&self.sender, &self.receiver].iter().for_each(|host| host.wait_until_up("eth0"));
    }
}
