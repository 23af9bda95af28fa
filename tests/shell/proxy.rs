//! A proxy on the loopback interface, which speaks HTTP's CONNECT and SOCKS 5, and leads only to one mock hub.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const SOCKS_VERSION: u8 = 5;

pub struct Proxy {
    pub address: String,
    connections: Arc<AtomicUsize>,
}

impl Proxy {
    pub fn start(endpoint: &str) -> Self {
        let (listener, connections) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), connections: connections.clone() };
        let hub = endpoint.trim_start_matches("http://").to_owned();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                let _ = tunnel(client, &hub);
            }
        });
        proxy
    }

    /// Whether there has been a connection since this was last asked.
    pub fn was_used(&self) -> bool {
        self.connections.swap(0, Ordering::SeqCst) > 0
    }
}

fn take(stream: &mut TcpStream, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn tunnel(mut client: TcpStream, hub: &str) -> io::Result<()> {
    let mut opening = take(&mut client, 2)?;
    if let [SOCKS_VERSION, methods] = opening[..] {
        take(&mut client, methods.into())?;
        client.write_all(&[SOCKS_VERSION, 0])?;
        // A request to connect to an IPv4 address has ten bytes, and so has its answer.
        take(&mut client, 10)?;
        client.write_all(&[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        while !opening.ends_with(b"\r\n\r\n") {
            opening.extend(take(&mut client, 1)?);
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let mut server = TcpStream::connect(hub)?;
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    std::thread::spawn(move || io::copy(&mut from_client, &mut to_server));
    io::copy(&mut server, &mut client)?;
    client.shutdown(Shutdown::Both)
}
