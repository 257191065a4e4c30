//! Connects to the broker, and names what lies on it.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{FutureExt, Stream, StreamExt};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, Consumer, DefaultConnectionBuilder,
    ErrorKind, Event, ExchangeKind, Queue,
    options::{BasicConsumeOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    tcp::OwnedTLSConfig,
    types::{FieldTable, ShortString},
    uri::{AMQPScheme, AMQPUri},
};
use shaper_policy::{
    model::fleet::{BrokerUrl, Topic},
    syntax::problems::Problems,
};

pub const URL_VARIABLE: &str = "SHAPER_FLEET_URL";
pub const EVENTS: &str = "shaper.events";
pub const CONTROL: &str = "shaper.control";
pub const SHARES: &str = "shaper.shares";
pub const BANS: &str = "shaper.bans";

const PATIENCE: Duration = Duration::from_secs(10);
/// The broker's own minute would keep a node that was cut off from its queue for two.
const HEARTBEAT_SECONDS: u16 = 10;

#[derive(Clone)]
pub struct Broker {
    pub url: BrokerUrl,
    uri: AMQPUri,
    tls: OwnedTLSConfig,
}

/// A connection with one channel and one exchange. It closes when it is dropped.
pub struct Line {
    pub channel: Channel,
    exchange: &'static str,
    connection: Connection,
}

impl Broker {
    /// With no `url`, it takes the one in the environment.
    pub fn new(url: Option<BrokerUrl>, ca_file: Option<&Path>) -> Result<Self, Problems> {
        let from_environment = || {
            let text = std::env::var(URL_VARIABLE).map_err(|_| {
                format!("the fleet needs a broker: set {URL_VARIABLE}, or give `url` in [fleet] to a daemon and --url to `shaper fleet`")
            })?;
            BrokerUrl::parse(&text).map_err(|why| format!("{URL_VARIABLE}: {why}"))
        };
        let url = url.map_or_else(from_environment, Ok).map_err(Problems::of)?;
        let mut uri: AMQPUri =
            url.with_password().parse().map_err(|why| Problems::of(format!("{url}: {why}")))?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        // A URL that ends in a slash names a virtual host with no name, which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        if ca_file.is_some() && uri.scheme != AMQPScheme::AMQPS {
            return Err(Problems::of(format!("a CA file is given, but {url} is not amqps://")));
        }
        let read = |path: &Path| {
            fs::read_to_string(path)
                .map_err(|why| Problems::of(format!("cannot read {}: {why}", path.display())))
        };
        let tls = OwnedTLSConfig { identity: None, cert_chain: ca_file.map(read).transpose()? };
        Ok(Self { url, uri, tls })
    }

    pub fn user(&self) -> &str {
        &self.uri.authority.userinfo.username
    }

    /// `purpose` names the connection in the broker's own tools.
    pub async fn open(&self, exchange: &'static str, purpose: &str) -> Result<Line> {
        let open = async {
            let properties = ConnectionProperties::default()
                .with_connection_name(format!("shaper {purpose}").into());
            let connection = DefaultConnectionBuilder::new()?
                .with_uri(self.uri.clone())
                .with_properties(properties)
                .with_tls_config(self.tls.clone())
                .connect()
                .await?;
            let channel = connection.create_channel().await?;
            let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
            channel
                .exchange_declare(exchange.into(), ExchangeKind::Topic, durable, <_>::default())
                .await?;
            lapin::Result::Ok(Line { channel, exchange, connection })
        };
        let opened = match tokio::time::timeout(PATIENCE, open).await {
            Ok(opened) => opened.map_err(anyhow::Error::from),
            Err(_) => Err(anyhow!("no answer in {PATIENCE:?}")),
        };
        opened.map_err(|error| anyhow!("cannot use the broker at {}: {}", self.url, cause(&error)))
    }
}

impl Line {
    /// A durable queue, or with no name one that ends with the connection.
    pub async fn queue(&self, name: Option<&str>, patterns: &[&Topic]) -> Result<ShortString> {
        let options = QueueDeclareOptions {
            durable: name.is_some(),
            exclusive: name.is_none(),
            ..Default::default()
        };
        self.queue_with(name.unwrap_or_default(), options, FieldTable::default(), patterns).await
    }

    pub async fn queue_with(
        &self,
        name: &str,
        options: QueueDeclareOptions,
        arguments: FieldTable,
        patterns: &[&Topic],
    ) -> Result<ShortString> {
        let name = ShortString::try_new(name).context("bad name of a queue")?;
        let queue = self.channel.queue_declare(name, options, arguments).await?;
        for pattern in patterns {
            let (queue, key) = (queue.name().clone(), pattern.to_string().into());
            self.channel
                .queue_bind(queue, self.exchange.into(), key, <_>::default(), <_>::default())
                .await?;
        }
        Ok(queue.name().clone())
    }

    /// With its present counts of messages and consumers.
    pub async fn inspect(&self, queue: &ShortString) -> Result<Queue> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(self.channel.queue_declare(queue.clone(), passive, <_>::default()).await?)
    }

    /// The broker forgets each message as it sends it.
    pub async fn consume_unacknowledged(&self, queue: ShortString) -> Result<Consumer> {
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        Ok(self.channel.basic_consume(queue, "".into(), options, <_>::default()).await?)
    }

    /// For a message that the broker may refuse, since it then closes the channel.
    pub async fn spare_channel(&self) -> lapin::Result<Channel> {
        self.connection.create_channel().await
    }

    /// The reason each time that the broker stops reading from this line, and `None` when it goes on.
    /// It does so only to a line that publishes.
    pub fn alarms(&self) -> impl Stream<Item = Option<String>> {
        self.connection.events_listener().filter_map(async |event| match event {
            Event::ConnectionBlocked(why) => {
                Some(Some(format!("the broker has an alarm, and takes no messages: {why}")))
            }
            Event::ConnectionUnblocked => Some(None),
            _ => None,
        })
    }

    pub fn is_blocked(&self) -> bool {
        self.connection.status().blocked()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.channel.status().connected(), "the broker has closed the connection");
        Ok(())
    }

    /// Saying goodbye spares the broker's log a warning.
    pub async fn close(self) {
        tokio::time::timeout(PATIENCE / 10, self.say_goodbye()).await.ok();
    }

    async fn say_goodbye(&self) {
        const OK: u16 = 200;
        self.connection.close(OK, "done".into()).await.ok();
    }
}

/// lapin keeps a connection open for good if a request to consume was abandoned on it. That consumer
/// would go on taking messages from the others.
impl Drop for Line {
    fn drop(&mut self) {
        // The first poll hands the request to lapin's own thread.
        self.say_goodbye().now_or_never();
    }
}

pub fn persistent_json(id: &str) -> BasicProperties {
    const PERSISTENT: u8 = 2;
    BasicProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(PERSISTENT)
        .with_message_id(id.into())
}

/// RabbitMQ takes 128 MiB a message by default, and from version 4 on 16 MiB. It tells a client its
/// limit only in the text of a refusal.
pub fn is_too_large(error: &lapin::Error) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(refusal) if refusal.get_message().as_str().contains("message size"))
}

/// lapin's errors repeat their sources, so the whole chain would say everything twice.
pub fn cause(error: &anyhow::Error) -> String {
    if error.is::<lapin::Error>() { error.root_cause().to_string() } else { format!("{error:#}") }
}

/// Grows with each failure in a row, and is spread so that a fleet does not return all at once.
pub fn pause_after(failures: u32) -> Duration {
    let longest = Duration::from_millis(200 << failures.min(4));
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}
