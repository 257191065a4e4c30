//! RabbitMQ in a namespace of its own, with the accounts that `docs/fleet.md` describes.

use std::{
    cell::Cell,
    env,
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::Command,
    time::Duration,
};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    net::{Namespace, Process, stdout_of},
    wait_up_to,
};

pub const ADDRESS: &str = "198.51.100.1";
/// Of the users `node` and `operator`, as it stands in a URL.
pub const PASSWORD: &str = "s3cret%2Fword";

/// Names a folder that conda-forge's `rabbitmq-server` 4 is installed in.
const PREFIX_OF_VERSION_4: &str = "SHAPER_RABBITMQ4";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    /// Debian's.
    Three,
    /// With quorum queues by default.
    Four,
}

pub struct Broker {
    version: Version,
    /// Of an installation that is not Debian's.
    prefix: Option<PathBuf>,
    server: Option<Process>,
    _port_mapper: Process,
    pub namespace: Namespace,
    folder: TempDir,
    hosts: Cell<u8>,
}

impl Broker {
    pub fn create() -> Self {
        Self::of(Version::Three)
    }

    /// Makes all that it needs, and does not start it.
    pub fn of(version: Version) -> Self {
        let prefix = (version == Version::Four).then(|| {
            let prefix = env::var_os(PREFIX_OF_VERSION_4);
            PathBuf::from(prefix.unwrap_or_else(|| panic!("{PREFIX_OF_VERSION_4} is not set")))
        });
        let namespace = Namespace::create();
        namespace.ip(&format!("link set lo up; address add {ADDRESS}/32 dev lo"));
        // Left to itself, Erlang starts one that outlives it.
        let _port_mapper = Process::spawn(&mut namespace.command("epmd"));
        let folder = TempDir::new().unwrap();
        let broker = Self {
            version,
            prefix,
            server: None,
            _port_mapper,
            namespace,
            folder,
            hosts: Cell::new(0),
        };
        broker.make_certificates();
        broker.configure();
        broker
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn url(scheme: &str, user: &str) -> String {
        format!("{scheme}://{user}:{PASSWORD}@{ADDRESS}")
    }

    fn make_certificates(&self) {
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let server = format!(
            "-subj /CN=broker -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ADDRESS}"
        );
        for subject in ["-subj /CN=lab -keyout ca.key -out ca.pem", &server] {
            let words = request.split(' ').chain(subject.split_whitespace());
            stdout_of(
                Command::new("openssl").current_dir(&self.folder).args(words).output().unwrap(),
            );
        }
    }

    fn configure(&self) {
        let manual = include_str!("../../docs/fleet.md");
        let permissions = ["node", "operator"].map(|user| {
            let [configure, write, read] = ["configure", "write", "read"].map(|right| {
                let row = manual.lines().find_map(|it| it.strip_prefix(&format!("| {user} | {right} |")));
                row.unwrap().trim_matches([' ', '`', '|']).replace(r"\|", "|").replace("NAME", ".*")
            });
            json!({"user": user, "vhost": "/", "configure": configure, "write": write, "read": read})
        });
        let password = PASSWORD.replace("%2F", "/");
        let users =
            ["node", "operator"].map(|it| json!({"name": it, "password": password, "tags": ""}));
        let definitions =
            json!({"users": users, "vhosts": [{"name": "/"}], "permissions": permissions});
        fs::write(self.path("definitions.json"), definitions.to_string()).unwrap();
        fs::write(self.path("plugins"), "[].").unwrap();
        let folder = self.folder.path().display();
        let of_version = match self.version {
            Version::Three => "",
            Version::Four => "default_queue_type = quorum",
        };
        let settings = format!(
            "load_definitions = {folder}/definitions.json
listeners.tcp.default = 5672
listeners.ssl.default = 5671
ssl_options.certfile = {folder}/server.pem
ssl_options.keyfile = {folder}/server.key
{of_version}
"
        );
        fs::write(self.path("rabbitmq.conf"), settings).unwrap();
    }

    /// One of the broker's own programs.
    fn program(&self, name: &str) -> Command {
        let mut command = match &self.prefix {
            None => self.namespace.command(format!("/usr/lib/rabbitmq/bin/{name}")),
            Some(prefix) => {
                let mut command =
                    self.namespace.command(prefix.join("lib/rabbitmq/sbin").join(name));
                command.env("PATH", format!("{}/bin:/usr/bin:/bin", prefix.display()));
                command
            }
        };
        command.current_dir(&self.folder);
        for (variable, name) in [
            ("HOME", ""),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "log"),
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
        ] {
            command.env(variable, self.path(name));
        }
        // On a busy machine, `rabbitmqctl` loses its turns by spinning while it waits for work.
        command.env("ERL_FLAGS", "+sbwt none +sbwtdcpu none +sbwtdio none");
        // The second makes the script become the server, so that there is one process to kill.
        command.env("RABBITMQ_NODENAME", "rabbit@localhost").env("RUNNING_UNDER_SYSTEMD", "1");
        command
    }

    pub fn set_memory_alarm(&self, is_on: bool) {
        let share_of_memory = if is_on { "0" } else { "0.9" };
        self.control(&["set_vm_memory_high_watermark", share_of_memory]);
    }

    /// Runs `rabbitmqctl`, and gives its output.
    #[track_caller]
    pub fn control(&self, arguments: &[&str]) -> String {
        stdout_of(self.program("rabbitmqctl").args(arguments).output().unwrap())
    }

    pub fn start(&mut self) {
        let output = File::create(self.path("output")).unwrap();
        let mut server = Process::spawn(self.program("rabbitmq-server").stdout(output));
        // It takes seconds of CPU, and Erlang gives up its turns when others want them.
        wait_up_to(Duration::from_secs(300), "the broker listens", || {
            let output = || fs::read_to_string(self.path("output")).unwrap();
            assert!(server.0.try_wait().unwrap().is_none(), "the broker has ended: {}", output());
            let listens = |port| TcpStream::connect((ADDRESS, port)).is_ok();
            self.namespace.within(|| listens(5671) && listens(5672))
        });
        self.server = Some(server);
        self.assert_version();
    }

    /// The server states its version in its answer to the header of the protocol.
    fn assert_version(&self) {
        let mut stream = self.namespace.within(|| TcpStream::connect((ADDRESS, 5672)).unwrap());
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        stream.write_all(b"AMQP\0\0\x09\x01").unwrap();
        let mut header = [0; 7];
        stream.read_exact(&mut header).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(*header.last_chunk().unwrap()) as usize];
        stream.read_exact(&mut frame).unwrap();
        let frame = String::from_utf8_lossy(&frame);
        // The key and the type of the value are followed by four bytes of its length.
        let version = &frame.split_once("\x07versionS").unwrap().1[4..];
        let major = match self.version {
            Version::Three => "3.",
            Version::Four => "4.",
        };
        assert!(version.starts_with(major), "this is not RabbitMQ {major}x: {frame:?}");
    }

    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Gives `host` a device `wan0` that leads to the broker and nowhere else.
    pub fn connect(&self, host: &Namespace) {
        let number = self.hosts.replace(self.hosts.get() + 1) + 2;
        let own = format!("198.51.100.{number}");
        self.namespace.ip(&format!(
            "link add host{number} up type veth peer name wan0 netns {}; route add {own} dev host{number}",
            host.name
        ));
        host.ip(&format!("link set wan0 up; address add {own} peer {ADDRESS} dev wan0"));
    }
}
