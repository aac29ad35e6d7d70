//! An API behind a limit for each client address.
//!
//! ```text
//! cargo run --release --example gateway --all-features
//! ```
//!
//! | Variable | Default | |
//! |---|---|---|
//! | `QUOTA` | `10/min burst 5` | each client's quota |
//! | `LISTEN` | `127.0.0.1:0` | the address to serve on; port 0 takes a free one |
//! | `PROXIES` | none | load balancers' networks, between commas |
//! | `REDIS_URL` | none | shares the limit with every gateway on that Redis |

use std::env;
use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use axum::{Router, routing::get};
use tokenwell::http::RateLimitLayer;
use tokenwell::{Quota, Store};
use tokio::net::TcpListener;

async fn serve() -> Result<(), Box<dyn Error>> {
    let quota: Quota = env::var("QUOTA").as_deref().unwrap_or("10/min burst 5").parse()?;
    let store = Store::connect(env::var("REDIS_URL").as_deref().unwrap_or("memory")).await?;
    let limit = RateLimitLayer::new(store.limiter("gateway", quota)?);
    let proxies = env::var("PROXIES").unwrap_or_default();
    let limit = limit.trust_proxies(proxies.split_terminator(','))?;

    let hello = get(async || "Hello.\n");
    // A layer covers the routes added before it.
    let app = Router::new().route("/api", hello.clone()).route_layer(limit).route("/free", hello);

    let listener =
        TcpListener::bind(env::var("LISTEN").as_deref().unwrap_or("127.0.0.1:0")).await?;
    println!("Each client gets {quota} on /api; /free has no limit. Try:");
    println!("curl -i 'http://{}/api?try=[1-6]'", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("gateway: {error}");
    ExitCode::FAILURE
}
