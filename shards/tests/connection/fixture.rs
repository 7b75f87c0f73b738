//! Two real shards on one executor, with a temporary store and one topic.

use std::net::TcpListener;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, or};
use futures_lite::io::BufReader;
use futures_lite::{AsyncBufReadExt, AsyncWriteExt};
use glommio::LocalExecutorBuilder;
use glommio::net::UnixStream;
use glommio::timer::sleep;
use millrace_broker::Shard;
use millrace_client::{Client, Config, TopicOptions};
use millrace_protocols::adapter_counters;
use millrace_protocols::connection::{Connections, listen};
use millrace_protocols::wire::WireAdapter;
use millrace_replication::Usage;
use millrace_replication::cluster::ShardSetup;
use millrace_runtime::uring::{PREEMPT_NEVER, UringDisk, UringHost};
use millrace_shards::{Options, Security, Store};
use millrace_state::cluster::{Address, ClientProtocol, Listener};

use crate::adapter::{LineAdapter, PROBE, Probe, TOPIC};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fixture {
    pub probe: Rc<Probe>,
    /// Of the shard that does not own the topic's lane. Test connections start there.
    pub connections: Rc<Connections>,
    shards: Vec<Rc<Shard>>,
    wire_port: u16,
}

pub fn run(options: Options, test: impl AsyncFnOnce(Fixture)) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let store = Store::open(&dir.path().join("metadata"), &dir.path().join("data")).unwrap();
    let security =
        Security::start(Vec::new(), Default::default(), &[], &mut Default::default()).unwrap();
    let cores = vec![0, 1];
    let options = Arc::new(Options { cores, ..options });
    let builder = LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
    builder.make().unwrap().run(or(
        async { test(Fixture::open(options, &store, &security).await).await },
        async {
            sleep(TEST_TIMEOUT).await;
            panic!("the test took over {TEST_TIMEOUT:?}");
        },
    ));
    security.stop(Instant::now() + TEST_TIMEOUT);
}

pub async fn until(is_reached: impl Fn() -> bool) {
    while !is_reached() {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Runs `work` with a Wire v2 client, on a thread of its own.
async fn with_client<T: Send + 'static>(
    port: u16,
    work: impl AsyncFnOnce(Client) -> T + Send + 'static,
) -> T {
    let config = Config::new([format!("127.0.0.1:{port}")]);
    let thread = std::thread::spawn(move || {
        block_on(async { work(Client::connect(config).await.unwrap()).await })
    });
    until(|| thread.is_finished()).await;
    thread.join().unwrap()
}

impl Fixture {
    async fn open(options: Arc<Options>, store: &Store, security: &Security) -> Self {
        let (layout, usage) = (store.layout(), Usage::new(&options));
        let host = Rc::new(UringHost::new(Instant::now()));
        let disk = Rc::new(UringDisk::new().unwrap());
        let mut shards = Vec::new();
        for index in 0..2 {
            let setup = ShardSetup {
                index,
                host: host.clone(),
                disk: disk.clone(),
                network: None,
                options: options.clone(),
                layout: layout.clone(),
                usage: usage.clone(),
            };
            shards.push(Shard::open(setup).await.unwrap());
        }
        for (from, to) in [(0, 1), (1, 0)] {
            let (outbox, receiver) = (shards[from].outbox(to), shards[to].clone());
            let carry = async move {
                loop {
                    receiver.deliver(outbox.take().await);
                }
            };
            glommio::spawn_local(carry).detach();
        }
        let connections = [0, 1].map(|index| {
            Connections::start(
                shards[index].api().clone(),
                security.workers(),
                adapter_counters(),
            )
        });

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (host, port) = ("127.0.0.1".into(), listener.local_addr().unwrap().port());
        let address = Address { host, port };
        shards[0].start(address.clone(), None).await.unwrap();
        let wire = Arc::new(Listener::of_broker(ClientProtocol::Wire, address));
        let accept =
            listen::accept::<WireAdapter>(connections[0].clone(), listener.into(), wire, None);
        glommio::spawn_local(accept).detach();

        let create = async |client: Client| {
            let options = TopicOptions::new().partitions(1);
            client.create_topic(TOPIC, options).await.unwrap()
        };
        let owner = with_client(port, create).await.partitions[0].lane as usize % 2;
        until(|| connections.iter().all(|it| it.count() == 0)).await;
        Self {
            probe: PROBE.with(Rc::clone),
            connections: connections[1 - owner].clone(),
            shards,
            wire_port: port,
        }
    }

    pub fn connect(&self) -> Peer {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        theirs.set_nonblocking(true).unwrap();
        let listener = Listener::of_broker(ClientProtocol::Wire, Address::default());
        listen::accept_embedded(
            &self.connections,
            theirs.into(),
            listener.into(),
            LineAdapter,
        );
        // SAFETY: the descriptor is a connected socket, and its ownership passes here.
        let stream = unsafe { UnixStream::from_raw_fd(ours.into_raw_fd()) };
        Peer(BufReader::new(stream))
    }

    pub async fn deny_reads(&self) {
        let alter = async |client: Client| {
            let options = TopicOptions::new().set("auth_policy", "deny_read");
            client.alter_topic(TOPIC, options).await.unwrap();
        };
        with_client(self.wire_port, alter).await;
    }

    /// Waits until the lanes have exactly `count` long polls.
    pub async fn until_parked(&self, count: usize) {
        let parked = || self.shards.iter().map(|it| it.parked_requests());
        until(|| parked().sum::<usize>() == count).await;
    }
}

/// The client's end of a connection.
pub struct Peer(BufReader<UnixStream>);

impl Peer {
    pub async fn send(&mut self, requests: &[&str]) {
        let lines = requests.join("\n") + "\n";
        self.0.write_all(lines.as_bytes()).await.unwrap();
    }

    /// Closes the client's half. Replies can still be read.
    pub async fn hang_up(&mut self) {
        let stream = self.0.get_ref();
        stream.shutdown(std::net::Shutdown::Write).await.unwrap();
    }

    /// `None` once the broker has closed the connection.
    pub async fn receive(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).await.unwrap();
        line.pop().map(|_| line)
    }

    pub async fn expect(&mut self, replies: &[&str]) {
        for reply in replies {
            assert_eq!(self.receive().await.as_deref(), Some(*reply));
        }
    }

    pub async fn expect_in_any_order(&mut self, sorted_replies: &[&str]) {
        let mut received = Vec::new();
        for _ in sorted_replies {
            received.push(self.receive().await.unwrap());
        }
        received.sort();
        assert_eq!(received, sorted_replies);
    }
}
