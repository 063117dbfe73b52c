//! The floor under a transfer: one QUIC stream between two threads, from memory, hashed on arrival and thrown away.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use apollo_shared::transport::{CHUNK, Endpoint, Token};

fn on_one_thread<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

pub fn bytes_a_second(size: u64) -> Result<f64> {
    let (token, (tell, told)) = (Token::generate()?, std::sync::mpsc::channel());
    let bind = || Endpoint::bind(([127, 0, 0, 1], 0).into(), &token);
    let send = async {
        let endpoint = bind()?;
        tell.send(endpoint.address()?)?;
        let connection = endpoint.accept().await.context("nobody dialled")?.await?;
        let (mut stream, chunk) = (connection.open_uni().await?, vec![7; CHUNK]);
        for _ in 0..size / CHUNK as u64 {
            stream.write_all(&chunk).await?;
        }
        stream.finish()?;
        connection.closed().await;
        Ok(())
    };
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| on_one_thread(send));
        let rate = on_one_thread(async {
            let endpoint = bind()?;
            let connection = endpoint.dial(told.recv()?).await?;
            let (start, mut stream) = (Instant::now(), connection.accept_uni().await?);
            let (mut hasher, mut buffer, mut filled) = (blake3::Hasher::new(), vec![0; CHUNK], 0);
            // BLAKE3 is several times as fast on whole chunks as on packets.
            while let Some(read) = stream.read(&mut buffer[filled..]).await? {
                filled = (filled + read) % CHUNK;
                if filled == 0 {
                    hasher.update(&buffer);
                }
            }
            std::hint::black_box(hasher.finalize());
            let rate = hasher.count() as f64 / start.elapsed().as_secs_f64();
            endpoint.close().await;
            ensure!(hasher.count() + CHUNK as u64 > size, "the stream was cut short");
            Ok(rate)
        });
        sender.join().map_err(|_| anyhow!("the sender panicked"))?.and(rate)
    })
}
