//! From a kubeconfig to a client.
//!
//! kube would build one, but it has rustls parse the client's certificate, and rustls reads only X.509
//! version 3. NNF's guide has a site make a version 1 certificate, which the API server accepts.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderValue, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

const CONNECT_LIMIT: Duration = Duration::from_secs(4);

/// The text completes "waiting for ...".
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("a kubeconfig: there is no home directory, so set rabbit.kubeconfig")]
    NoHome,
    #[error("a usable kubeconfig at {}: {}", path.display(), root_cause(&**cause))]
    Unusable { path: PathBuf, cause: BoxError },
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("its client certificate and its client key must be given together, in PEM")]
    Identity,
    #[error("its proxy-url must begin with http://, https:// or socks5://")]
    ProxyScheme,
}

/// A client for the current context, and the URL of its server.
pub async fn client(path: Option<&Path>) -> Result<(kube::Client, String), KubeconfigError> {
    let default = || Some(std::env::home_dir()?.join(".kube/config"));
    let path = path.map(PathBuf::from).or_else(default).ok_or(KubeconfigError::NoHome)?;
    read(&path).await.map_err(|cause| KubeconfigError::Unusable { path, cause })
}

async fn read(path: &Path) -> Result<(kube::Client, String), BoxError> {
    let file = Kubeconfig::read_from(path)?;
    // Only the file's own proxy counts. One in the scheduler's environment is meant for the internet.
    let proxy = proxy_url(&file).map(str::parse::<Uri>).transpose()?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    let identity = take_identity(&mut config.auth_info)?;
    let mut tls = config.rustls_client_config()?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    let https = || HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
    let mut server = https();
    if let Some(name) = config.tls_server_name.clone() {
        server = server.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let (server, mut tcp) = (server.enable_http1(), HttpConnector::new());
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_LIMIT));
    let client = match proxy.as_ref().map(|url| (url, url.scheme_str(), credentials(url))) {
        None => over(server.wrap_connector(tcp), &config),
        Some((url, Some("http" | "https"), credentials)) => {
            let mut tunnel = Tunnel::new(url.clone(), https().enable_http1().wrap_connector(tcp));
            if let Some((user, password)) = credentials {
                let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
                tunnel = tunnel.with_auth(HeaderValue::try_from(basic)?);
            }
            over(server.wrap_connector(tunnel), &config)
        }
        Some((url, Some("socks5" | "socks5h"), credentials)) => {
            let mut socks = SocksV5::new(url.clone(), tcp);
            if let Some((user, password)) = credentials {
                socks = socks.with_auth(user, password);
            }
            over(server.wrap_connector(socks), &config)
        }
        Some(_) => Err(Unusable::ProxyScheme.into()),
    };
    Ok((client?, config.cluster_url.to_string()))
}

fn proxy_url(file: &Kubeconfig) -> Option<&str> {
    let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?;
    cluster.proxy_url.as_deref().filter(|url| !url.is_empty())
}

/// The user and the password in a URL.
fn credentials(url: &Uri) -> Option<(String, String)> {
    let (both, _) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = both.split_once(':').unwrap_or((both, ""));
    let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decoded(user), decoded(password)))
}

/// Removes the client's certificate and key, and pairs them without looking inside the certificate.
fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>, BoxError> {
    let load = |data: Option<&str>, file: Option<String>| -> Result<Option<Vec<u8>>, BoxError> {
        Ok(match data {
            Some(data) => Some(BASE64_STANDARD.decode(data.split_whitespace().collect::<String>())?),
            None => file.map(std::fs::read).transpose()?,
        })
    };
    let certificate = load(user.client_certificate_data.take().as_deref(), user.client_certificate.take())?;
    let key_data = user.client_key_data.take();
    let key = load(key_data.as_ref().map(ExposeSecret::expose_secret), user.client_key.take())?;
    if certificate.is_none() && key.is_none() {
        return Ok(None);
    }
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&certificate.unwrap_or_default()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(Unusable::Identity)?;
    let key = PrivateKeyDer::from_pem_slice(&key.unwrap_or_default()).map_err(|_| Unusable::Identity)?;
    Ok(Some(CertifiedKey::new(chain, rustls::crypto::ring::sign::any_supported_type(&key)?)))
}

fn over(
    connector: impl Connect + Clone + Send + Sync + 'static,
    config: &kube::Config,
) -> Result<kube::Client, BoxError> {
    let mut pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).build(connector));
    Ok(kube::Client::new(service, &config.default_namespace))
}

/// The layers above the cause only name libraries. Lines after the first may quote a kubeconfig's secrets.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    cause.to_string().lines().next().unwrap_or_default().to_owned()
}
