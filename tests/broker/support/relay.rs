//! A relay on loopback through which all the links of a test's cluster go.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::cluster::{INTERNAL_PORT, internal_address};
use super::{Cluster, Setup, allowed_cores};

const GREETING_BYTES: usize = 42;

/// Its threads end when it is dropped.
pub struct Relay {
    state: Arc<Mutex<State>>,
    listeners: Vec<TcpListener>,
}

#[derive(Default)]
struct State {
    /// What went one way on each connection.
    carried: Vec<Vec<u8>>,
    /// Each socket, with the nodes at the two ends of its link.
    sockets: Vec<([u32; 2], TcpStream)>,
    /// No link may have all of these nodes at its ends, unless there are none.
    cut: Vec<u32>,
    newest_protocol: Option<u16>,
}

impl State {
    fn is_cut(&self, ends: &[u32; 2]) -> bool {
        !self.cut.is_empty() && self.cut.iter().all(|node| ends.contains(node))
    }
}

impl Relay {
    /// As [`Cluster::plan`], with nodes that know each other only by the relay's addresses.
    pub fn plan(count: u32, adjust: impl Fn(u32, Setup) -> Setup) -> (Self, Cluster) {
        let cores = allowed_cores().into_iter().cycle().take(count as usize);
        let setups = cores.map(|core| Setup::new().shards(1).set("runtime.cores", [core]));
        let setups = Vec::from_iter(setups);
        let (state, mut listeners, mut peers) = (Arc::default(), Vec::new(), Vec::new());
        for (id, setup) in (1..).zip(&setups) {
            let listener = TcpListener::bind((setup.host(), INTERNAL_PORT + 1)).unwrap();
            peers.push(format!("{id}@{}", listener.local_addr().unwrap()));
            listeners.push(listener.try_clone().unwrap());
            let (state, node) = (Arc::clone(&state), internal_address(setup));
            std::thread::spawn(move || {
                while let Ok((dialler, _)) = listener.accept() {
                    let (state, node) = (Arc::clone(&state), node.clone());
                    std::thread::spawn(move || join(&state, dialler, id, &node));
                }
            });
        }
        let adjust = |id, setup: Setup| adjust(id, setup.set("cluster.peers", &peers));
        let cluster = Cluster::plan_on(setups.into_iter(), adjust);
        (Self { state, listeners }, cluster)
    }

    /// Ends the links of one node and refuses new ones, or with `None` lets all through again.
    pub fn cut_off(&self, node: Option<u32>) {
        self.cut(node.as_slice());
    }

    /// The same for the links between two nodes, or for all of one's.
    pub fn cut(&self, nodes: &[u32]) {
        let mut state = self.state.lock().unwrap();
        state.cut = nodes.into();
        for (ends, socket) in &state.sockets {
            if state.is_cut(ends) {
                drop(socket.shutdown(Shutdown::Both));
            }
        }
    }

    /// Has every greeting say that its node speaks nothing newer.
    pub fn lower_protocol(&self, newest: u16) {
        self.state.lock().unwrap().newest_protocol = Some(newest);
    }

    pub fn carried_bytes(&self) -> usize {
        let state = self.state.lock().unwrap();
        state.carried.iter().map(Vec::len).sum()
    }

    pub fn has_carried(&self, bytes: &[u8]) -> bool {
        let state = self.state.lock().unwrap();
        (state.carried.iter()).any(|carried| memchr::memmem::find(carried, bytes).is_some())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        for listener in &self.listeners {
            _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}

fn join(state: &Mutex<State>, mut dialler: TcpStream, to: u32, address: &str) -> io::Result<()> {
    let greeting = read_greeting(state, &mut dialler)?;
    let ends = [u32::from_be_bytes(greeting[8..12].try_into().unwrap()), to];
    let mut listener = TcpStream::connect(address)?;
    listener.write_all(&greeting)?;
    let answer = read_greeting(state, &mut listener)?;
    {
        let mut state = state.lock().unwrap();
        if state.is_cut(&ends) {
            return Ok(());
        }
        for socket in [&dialler, &listener] {
            socket.set_nodelay(true)?;
            state.sockets.push((ends, socket.try_clone()?));
        }
        state.carried.extend([greeting.into(), answer.into()]);
    }
    drop(dialler.write_all(&answer));
    std::thread::scope(|scope| {
        scope.spawn(|| carry(state, &listener, &dialler));
        carry(state, &dialler, &listener);
    });
    Ok(())
}

fn read_greeting(state: &Mutex<State>, from: &mut TcpStream) -> io::Result<[u8; GREETING_BYTES]> {
    let mut greeting = [0; GREETING_BYTES];
    from.read_exact(&mut greeting)?;
    if let Some(newest) = state.lock().unwrap().newest_protocol {
        greeting[6..8].copy_from_slice(&newest.to_be_bytes());
    }
    Ok(greeting)
}

fn carry(state: &Mutex<State>, mut from: &TcpStream, mut to: &TcpStream) {
    let (mut buffer, mut locked) = (vec![0; 64 << 10], state.lock().unwrap());
    let at = locked.carried.len();
    locked.carried.push(Vec::new());
    drop(locked);
    while let Ok(bytes @ 1..) = from.read(&mut buffer) {
        state.lock().unwrap().carried[at].extend(&buffer[..bytes]);
        if to.write_all(&buffer[..bytes]).is_err() {
            break;
        }
    }
    drop((from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both)));
}
