//! Fetches over quinn, a stream for each. Both ends run on the caller's thread.

use std::{net::UdpSocket, sync::Arc, time::Duration};

use nix::sys::socket::{setsockopt, sockopt};
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime,
    TransportConfig,
    congestion::{BbrConfig, CubicConfig},
    rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer},
};
use shaper_lab::path::{Path, SERVER, client_address};
use tokio::{runtime, time};

use super::{Clock, Effort, Fetches, Flow, Record};

const NAME: &str = "server.test";
/// A full frame over its payload, once quinn has found the path's MTU.
const OVERHEAD: f64 = 1494.0 / 1420.0;
/// So large that flow control never holds the server back.
const WINDOW_BYTES: u32 = 16 << 20;

pub fn run(path: &Path, flow: &Flow, fetches: Fetches, clock: Clock) -> Record {
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut record = Record::default();
    runtime.block_on(async {
        let (server, client) = connect(path, flow, fetches.congestion).await;
        tokio::spawn(serve(server.clone(), fetches.bytes));
        let all = fetch_all(&client, flow, fetches, clock, &mut record);
        time::timeout(until(clock, flow.during.end), all).await.ok();
        let stats = server.stats();
        let (bytes, resent_bytes) = (stats.udp_tx.bytes, stats.path.lost_bytes);
        record.efforts.push(Effort { time: clock.now(), bytes, resent_bytes });
    });
    record
}

fn until(clock: Clock, time: f64) -> Duration {
    Duration::try_from_secs_f64(time - clock.now()).unwrap_or_default()
}

/// Gives the server's end and the client's.
async fn connect(path: &Path, flow: &Flow, congestion: &str) -> (Connection, Connection) {
    let (server_config, client_config) = configs(congestion);
    let server = path.server.within(|| UdpSocket::bind((SERVER, 0)).unwrap());
    let client =
        path.clients.within(|| UdpSocket::bind((client_address(flow.subscriber), 0)).unwrap());
    let [server, client] =
        [(server, Some(server_config)), (client, None)].map(|(socket, config)| {
            // Or a client that waits for the CPU loses packets.
            setsockopt(&socket, sockopt::RcvBufForce, &(WINDOW_BYTES as usize)).unwrap();
            Endpoint::new(EndpointConfig::default(), config, socket, Arc::new(TokioRuntime))
                .unwrap()
        });
    let connecting = client.connect_with(client_config, server.local_addr().unwrap(), NAME);
    let accepting = tokio::spawn(async move { server.accept().await.unwrap().await.unwrap() });
    let client = connecting.unwrap().await.unwrap();
    (accepting.await.unwrap(), client)
}

fn configs(congestion: &str) -> (ServerConfig, ClientConfig) {
    let mut transport = TransportConfig::default();
    match congestion {
        "bbr" => transport.congestion_controller_factory(Arc::new(BbrConfig::default())),
        _ => transport.congestion_controller_factory(Arc::new(CubicConfig::default())),
    };
    // The path has no checksum offload, without which some kernels refuse to segment UDP.
    transport.enable_segmentation_offload(false).stream_receive_window(WINDOW_BYTES.into());
    let transport = Arc::new(transport);

    let identity = rcgen::generate_simple_self_signed([NAME.into()]).unwrap();
    let certificate = identity.cert.der().clone();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let mut server = ServerConfig::with_single_cert(vec![certificate], key.into()).unwrap();
    let mut client = ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    server.transport_config(transport.clone());
    client.transport_config(transport);
    (server, client)
}

async fn serve(connection: Connection, bytes: u64) {
    let body = vec![0; bytes as usize];
    while let Ok((mut response, _)) = connection.accept_bi().await {
        // Dropping the stream ends it.
        response.write_all(&body).await.ok();
    }
}

async fn fetch_all(
    connection: &Connection,
    flow: &Flow,
    fetches: Fetches,
    clock: Clock,
    record: &mut Record,
) {
    for time in fetches.times(&flow.during) {
        time::sleep(until(clock, time)).await;
        let begun = clock.now();
        let (mut request, mut response) = connection.open_bi().await.unwrap();
        request.finish().unwrap();
        while let Some(chunk) = response.read_chunk(usize::MAX, true).await.unwrap() {
            record.arrivals.push((clock.now(), chunk.bytes.len() as f64 * OVERHEAD));
        }
        record.trips.push((begun, clock.now() - begun));
    }
}
