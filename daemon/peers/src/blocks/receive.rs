//! The receiver's side of a copy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::http::header::HOST;
use axum::http::{Request, Response};
use futures::channel::mpsc;
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use kvlodge_cache::{Name, PointSearch};
use kvlodge_engine::{Offer, Supplier, Wanted};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use super::PATH;
use super::speed::{Speed, Timing};
use crate::watch::SILENCE;
use crate::{PORT_HEADER, Peers};

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);
/// By itself, TLS would ask the system for a few kilobytes at a time.
const READ_BYTES: usize = 128 << 10;

/// A peer that is thought to hold a chain's first `blocks` blocks.
pub struct Holder {
    pub peers: Arc<Peers>,
    pub address: SocketAddr,
    pub blocks: usize,
    /// The position of its resume point, for a model with a state or a window.
    pub point: Option<usize>,
    /// `None` for a handover, whose blocks nobody would compute instead.
    pub speed: Option<Arc<Mutex<Speed>>>,
}

impl Supplier for Holder {
    fn latest_point(&self, _: &PointSearch) -> Option<usize> {
        self.point
    }

    fn offer(&self, wanted: &Wanted) -> Option<Offer> {
        let held = self.blocks.saturating_sub(wanted.depth);
        let blocks = held.min(wanted.names.len());
        if blocks == 0 {
            return None;
        }
        if let Some(mut speed) = self.speed.as_ref().map(|speed| speed.lock())
            && !speed.beats(blocks, wanted.pace)
        {
            speed.fade();
            return None;
        }
        let (supply, supplied) = mpsc::channel(self.peers.batch_blocks);
        let transfer = Transfer {
            peers: self.peers.clone(),
            address: self.address,
            names: wanted.names[..blocks].to_vec(),
            supply,
            timing: Timing::default(),
            waiting_since: None,
        };
        let unwanted = CancellationToken::new();
        let wanted = unwanted.clone().drop_guard();
        self.peers.runtime.spawn(transfer.run(unwanted, self.speed.clone()));
        // Dropping the supply ends the transfer.
        let supply = supplied.inspect(move |_| {
            let _kept = &wanted;
        });
        Some(Offer { blocks, supply: supply.boxed() })
    }
}

struct Transfer {
    peers: Arc<Peers>,
    address: SocketAddr,
    names: Vec<Name>,
    supply: mpsc::Sender<Vec<u8>>,
    timing: Timing,
    /// While it is the peer that is waited for.
    waiting_since: Option<Instant>,
}

impl Transfer {
    async fn run(mut self, unwanted: CancellationToken, speed: Option<Arc<Mutex<Speed>>>) {
        let outcome = unwanted.run_until_cancelled(self.receive_in_turn()).await;
        self.stop_waiting();
        if let Some(speed) = speed {
            speed.lock().note(&self.timing);
        }
        if let Some(Err(error)) = outcome {
            tracing::debug!(peer = %self.address, "a copy of blocks ended early: {error:#}");
        }
    }

    fn stop_waiting(&mut self) {
        self.timing.total += self.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    async fn receive_in_turn(&mut self) -> Result<()> {
        let peers = self.peers.clone();
        let _turn = peers.receiving.acquire().await?;
        self.waiting_since = Some(Instant::now());
        timeout(TRANSFER_TIMEOUT, self.receive()).await?
    }

    /// The connection is its own, and is driven by this task. With the shared client's, every 16 KiB would pass from
    /// one thread to another.
    async fn receive(&mut self) -> Result<()> {
        let stream = timeout(SILENCE, TcpStream::connect(self.address)).await??;
        stream.set_nodelay(true)?;
        let buffered = BufReader::with_capacity(READ_BYTES, stream);
        let stream = self.peers.connector.connect(self.address.ip().into(), buffered).await?;
        let mut http = http1::Builder::new();
        let (mut client, connection) = http.max_buf_size(READ_BYTES).handshake(TokioIo::new(stream)).await?;

        let config = &self.peers.config;
        let body: Vec<u8> = config.numerics.into_iter().chain(self.names.iter().flat_map(|name| name.0)).collect();
        let request = Request::post(PATH).header(HOST, self.address.to_string()).header(PORT_HEADER, config.admin_port);
        let request = request.body(Body::from(body))?;
        let exchange = async { self.read_blocks(client.send_request(request).await?.map(Body::new)).await };
        // The end of the connection, good or bad, shows in the response.
        let driving = connection.then(|_| std::future::pending());
        tokio::select! { outcome = exchange => outcome, outcome = driving => outcome }
    }

    async fn read_blocks(&mut self, response: Response<Body>) -> Result<()> {
        ensure!(response.status().is_success(), "the peer answered {}", response.status());
        let mut bytes = StreamReader::new(response.into_body().into_data_stream().map_err(std::io::Error::other));
        let block_bytes = self.peers.config.block_bytes;
        for _ in 0..self.names.len() {
            self.waiting_since.get_or_insert_with(Instant::now);
            let mut slots = Vec::with_capacity(block_bytes);
            while slots.len() < block_bytes {
                let rest = (block_bytes - slots.len()) as u64;
                let read = (&mut bytes).take(rest).read_buf(&mut slots).await?;
                ensure!(read > 0, "the peer holds no more");
            }
            self.stop_waiting();
            if self.timing.blocks == 0 {
                self.timing.first_block = self.timing.total;
            }
            self.timing.blocks += 1;
            self.supply.send(slots).await?;
        }
        Ok(())
    }
}
