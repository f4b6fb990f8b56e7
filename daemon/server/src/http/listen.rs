//! Connections, each with bounded memory and time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kvlodge_peers::TLS_HANDSHAKE;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::replica::Replica;

const MAX_CONNECTIONS: u32 = 16_384;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For a connection's first byte.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// For a request's headers. It outlasts the 60 s for which proxies commonly keep an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Routes {
    pub plain: Router,
    /// The tenants' routes, which peers reach over TLS on this port.
    pub for_peers: Option<(Arc<Replica>, Router)>,
}

/// Marks a request that came over a peer's connection. No header can.
#[derive(Clone, Copy)]
pub struct FromPeer;

/// Serves until `stop`, and then until every running request has its answer.
pub async fn listen(listener: TcpListener, routes: Routes, stop: CancellationToken) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accepting = async {
        while let Ok(place) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let (routes, stop) = (routes.clone(), stop.clone());
                    tokio::spawn(async move {
                        if let Err(error) = greet(stream, routes, stop).await {
                            tracing::debug!("a connection ended: {error:#}");
                        }
                        drop(place);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    let _all_closed = room.acquire_many(MAX_CONNECTIONS).await;
}

async fn greet(stream: TcpStream, routes: Routes, stop: CancellationToken) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel then closes on a client that has vanished or stopped reading.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(IDLE_TIMEOUT))?;
    let hurried = async {
        stop.cancelled().await;
        sleep(LINGER).await;
    };
    let mut first = [0];
    tokio::select! {
        opened = timeout(OPENING_TIMEOUT, stream.peek(&mut first)) => opened??,
        () = hurried => return Ok(()),
    };
    let Some((replica, tenants)) = routes.for_peers.filter(|_| first == [TLS_HANDSHAKE]) else {
        return converse(stream, routes.plain, stop).await;
    };
    let peers = replica.peers.get().context("this replica has no peers yet")?;
    let (stream, router) = timeout(OPENING_TIMEOUT, peers.accept(stream)).await??;
    converse(stream, router.merge(tenants.layer(Extension(FromPeer))), stop).await
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    {
        let mut connection = std::pin::pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .max_buf_size(MAX_HEADER_BYTES)
                .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router))
        );
        tokio::select! {
            biased;
            outcome = &mut connection => outcome?,
            () = stop.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await?;
            }
        }
    }
    // Closing on an unread body resets the connection, and the client would lose the refusal that it was sent.
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await??;
    Ok(())
}
