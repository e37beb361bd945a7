//! TLS settings. TLS shares each port with plain text, and is told by a connection's first byte.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

/// No frame starts with this, as it would be over 350 MB long.
pub const HANDSHAKE_BYTE: u8 = 0x16;

#[derive(Debug, Clone)]
pub struct Tls {
    pub config: Arc<ServerConfig>,
    pub allows_plain_text: bool,
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found
        .ok()
        .filter(|found| !found.is_empty())
        .with_context(|| format!("cannot read a PEM certificate from {}", path.display()))
}

impl Tls {
    /// With `client_ca`, a client must show a certificate that it has signed.
    pub fn load(
        certificate: &Path,
        key: &Path,
        client_ca: Option<&Path>,
        allows_plain_text: bool,
    ) -> anyhow::Result<Self> {
        let provider = hypergol_remoting::dial::crypto();
        let verifier = match client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?.into_iter().try_for_each(|root| roots.add(root))?;
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), Arc::clone(&provider)).build()?
            }
        };
        // The parser's error could quote the key.
        let private = PrivateKeyDer::from_pem_file(key)
            .ok()
            .with_context(|| format!("cannot read an unencrypted PEM key from {}", key.display()))?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(certificate)?, private);
        Ok(Self {
            config: Arc::new(config.context("--tls-key does not suit --tls-cert")?),
            allows_plain_text,
        })
    }
}
