//! A loopback relay in front of a test's server, which can lose replies.
#![allow(unreachable_pub, reason = "a test binary exports nothing")]

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::server::Server;

/// What becomes of the connection that carries the next reply. The reply is lost either way.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Close,
    FallSilent,
}

pub struct Proxy {
    pub url: String,
    next: Arc<Mutex<Option<Mishap>>>,
}

impl Proxy {
    pub async fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (next, port) = (Arc::<Mutex<_>>::default(), server.port);
        let proxy = Self { url, next: next.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, next.clone()));
            }
        });
        proxy
    }

    pub fn lose_next_reply(&self, mishap: Mishap) {
        *self.next.lock().unwrap() = Some(mishap);
    }
}

async fn relay(mut client: TcpStream, port: u16, next: Arc<Mutex<Option<Mishap>>>) {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    let back = async {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = replies.read(&mut buffer).await {
            let mishap = next.lock().unwrap().take();
            match mishap {
                Some(Mishap::Close) => break,
                Some(Mishap::FallSilent) => std::future::pending().await,
                None => drop(to_client.write_all(&buffer[..length]).await),
            }
        }
    };
    tokio::select! {
        _ = tokio::io::copy(&mut requests, &mut to_server) => {}
        () = back => {}
    }
}
