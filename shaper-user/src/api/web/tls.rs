//! The certificate and its key. A renewed pair is taken up with no restart.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use shaper_engine::report::status::WebStatus;
use tokio::sync::watch;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::daemon::{journal, mutex::lock};

const READ_EVERY: Duration = Duration::from_secs(5);

pub struct Tls {
    /// The certificate's and the key's.
    paths: [PathBuf; 2],
    /// With the contents that it was made of.
    current: Mutex<([Vec<u8>; 2], TlsAcceptor)>,
}

impl Tls {
    pub fn open(paths: [PathBuf; 2]) -> Result<Self> {
        let contents = read(&paths)?;
        let acceptor = acceptor_of(&contents, &paths)?;
        Ok(Self { paths, current: (contents, acceptor).into() })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        lock(&self.current).1.clone()
    }

    /// For as long as the process lives.
    pub fn follow_files(&self, status: &watch::Sender<Option<WebStatus>>) {
        loop {
            thread::sleep(READ_EVERY);
            let error = self.renew().context("the page keeps its earlier certificate").err();
            status.send_modify(|status| {
                let (Some(status), error) = (status, error.map(|it| format!("{it:#}"))) else {
                    return;
                };
                journal::save(&status.error, &error, "the page's certificate can be read again");
                status.error = error;
            });
        }
    }

    fn renew(&self) -> Result<()> {
        let contents = read(&self.paths)?;
        if contents != lock(&self.current).0 {
            let acceptor = acceptor_of(&contents, &self.paths)?;
            *lock(&self.current) = (contents, acceptor);
            tracing::info!("the page has a new certificate");
        }
        Ok(())
    }
}

fn read(paths: &[PathBuf; 2]) -> Result<[Vec<u8>; 2]> {
    let read =
        |path: &PathBuf| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    Ok([read(&paths[0])?, read(&paths[1])?])
}

fn acceptor_of([chain, key]: &[Vec<u8>; 2], paths: &[PathBuf; 2]) -> Result<TlsAcceptor> {
    let [chain_file, key_file] = paths.each_ref().map(|it| it.display());
    let chain = Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(chain)).ok();
    let chain = chain.filter(|it| !it.is_empty());
    let chain = chain.with_context(|| format!("{chain_file} has no certificate in PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(key).ok();
    let key = key
        .with_context(|| format!("{key_file} has no private key in PEM, or one with a password"))?;
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but spares the program a second library beside the fleet's"
    )]
    let provider = ring::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("cannot use the key in {key_file} with {chain_file}"))?;
    Ok(Arc::new(config).into())
}
