//! One pinned executor: it opens its shard, then does what the [`Node`](crate::Node) tells it.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use glommio::{ExecutorJoinHandle, LocalExecutorBuilder, Placement};
use millrace_broker::{Shard, StartError};
use millrace_protocols::adapter_counters;
use millrace_protocols::connection::{Connections, listen};
use millrace_protocols::kafka::KafkaAdapter;
use millrace_protocols::rocketmq::grpc::GrpcService;
use millrace_protocols::rocketmq::remoting::Remoting;
use millrace_protocols::security::{Certificates, Worker, Workers};
use millrace_protocols::wire::WireAdapter;
use millrace_replication::cluster::ShardSetup;
use millrace_replication::peers::{Credentials, TcpNetwork};
use millrace_replication::{Layout, Message, Options, Usage};
use millrace_runtime::channel::{Receiver, Sender};
use millrace_runtime::uring::{PREEMPT_NEVER, UringDisk, UringHost, drop_tasks, set_spin};
use millrace_runtime::{Class, Signal, Task, pace};
use millrace_state::cluster::{ClientProtocol, Listener};

/// Registered buffers for flushes. Larger needs fall back to the allocator.
const IO_MEMORY_BYTES: RangeInclusive<usize> = 4 << 20..=12 << 20;
const INBOX_MAX: usize = 64;

/// Work that another thread gives to a core.
pub(crate) type Job = Box<dyn FnOnce(Rc<Core>) -> Task<()> + Send>;

/// The channels to and from one other shard.
pub(crate) struct Link {
    pub peer: usize,
    pub sender: Sender<Vec<Message>>,
    pub receiver: Receiver<Vec<Message>>,
}

/// What a job sees.
pub(crate) struct Core {
    pub shard: Rc<Shard>,
    pub connections: Rc<Connections>,
    /// `None` on a single node.
    pub peers: Option<Rc<TcpNetwork>>,
    acceptors: RefCell<Vec<Rc<Signal>>>,
}

/// What a core is started with.
#[derive(Clone)]
pub(crate) struct CoreSetup {
    pub options: Arc<Options>,
    pub layout: Layout,
    pub usage: Arc<Usage>,
    pub epoch: Instant,
    pub credentials: Option<Credentials>,
    pub workers: Workers,
}

impl CoreSetup {
    pub fn failure(&self, shard: usize, reason: impl ToString) -> StartError {
        StartError::Executor {
            shard,
            core: self.options.cores[shard],
            reason: reason.to_string(),
        }
    }
}

/// A core's thread, which ends when its inbox closes.
pub(crate) struct Thread {
    pub inbox: async_channel::Sender<Job>,
    /// Gives one result, or disconnects if the executor did not start.
    pub opened: mpsc::Receiver<Result<(), StartError>>,
    pub handle: ExecutorJoinHandle<()>,
}

pub(crate) fn spawn(index: usize, setup: &CoreSetup) -> Result<Thread, StartError> {
    let (inbox, jobs) = async_channel::bounded::<Job>(INBOX_MAX);
    let (report, opened) = mpsc::sync_channel(1);
    let own_setup = setup.clone();
    let io_bytes = (setup.options.flush_bytes_max * (setup.options.flushes_in_flight + 1))
        .clamp(*IO_MEMORY_BYTES.start(), *IO_MEMORY_BYTES.end());
    let handle = LocalExecutorBuilder::new(Placement::Fixed(setup.options.cores[index]))
        .name(&format!("shard{index}"))
        .preempt_timer(PREEMPT_NEVER)
        .io_memory(io_bytes)
        .spawn(move || async move {
            touch_io_memory(io_bytes);
            set_spin(own_setup.options.spin);
            let core = match Core::open(index, own_setup).await {
                Ok(core) => core,
                Err(error) => {
                    drop_tasks();
                    return drop(report.send(Err(error)));
                }
            };
            drop(report.send(Ok(())));
            core.run_jobs(jobs).await;
            drop_tasks();
        })
        .map_err(|error| setup.failure(index, error))?;
    Ok(Thread {
        inbox,
        opened,
        handle,
    })
}

/// Has the kernel give the registered buffers their pages now, as it does not if they cannot be locked.
fn touch_io_memory(bytes: usize) {
    const PIECE_BYTES: usize = 256 << 10;
    let pieces = (1..bytes / PIECE_BYTES).map(|_| glommio::allocate_dma_buffer(PIECE_BYTES));
    for mut piece in Vec::from_iter(pieces) {
        piece.as_bytes_mut().fill(0);
    }
}

impl Core {
    async fn open(index: usize, setup: CoreSetup) -> Result<Rc<Self>, StartError> {
        let disk = UringDisk::new().map_err(|error| setup.failure(index, error))?;
        let (host, node) = (
            Rc::new(UringHost::new(setup.epoch)),
            setup.options.node_id(),
        );
        let peers = setup
            .credentials
            .map(|credentials| TcpNetwork::new(host.clone(), node, credentials));
        let shard = Shard::open(ShardSetup {
            index,
            host,
            disk: Rc::new(disk),
            network: peers.clone().map(|peers| peers as _),
            options: setup.options,
            layout: setup.layout,
            usage: setup.usage,
        })
        .await?;
        peers.iter().for_each(|peers| shard.attach(peers));
        let connections =
            Connections::start(shard.api().clone(), setup.workers, adapter_counters());

        Ok(Rc::new(Self {
            shard,
            connections,
            peers,
            acceptors: RefCell::default(),
        }))
    }

    /// Runs each job as a task, until the inbox closes.
    async fn run_jobs(self: Rc<Self>, jobs: async_channel::Receiver<Job>) {
        let (closed, host) = (Rc::new(Signal::default()), self.shard.host().clone());
        let own = closed.clone();
        // A busy shard seldom lets glommio's own tasks run, so this is one of the shard's.
        let receive = async move {
            while let Ok(job) = jobs.recv().await {
                self.shard.host().spawn(job(self.clone()));
            }
            own.raise();
        };
        host.spawn_in(Class::Raft, Box::pin(receive));
        closed.wait().await;
    }

    /// Carries the mesh's messages from now on.
    pub fn connect(&self, links: Vec<Link>) {
        for Link {
            peer,
            mut sender,
            mut receiver,
        } in links
        {
            let (outbox, shard) = (self.shard.outbox(peer), self.shard.clone());
            let send = async move { while sender.send(outbox.take().await).await.is_ok() {} };
            let receive = async move {
                while let Some(messages) = receiver.recv().await {
                    for message in messages {
                        shard.deliver([message]);
                        pace().await;
                    }
                }
            };
            // They carry all clients' requests, so they must not stand in line with any one's.
            self.shard.host().spawn_in(Class::Raft, Box::pin(send));
            self.shard.host().spawn_in(Class::Raft, Box::pin(receive));
        }
    }

    pub fn listen(&self, socket: OwnedFd, listener: Listener, tls: Option<Worker<Certificates>>) {
        let closed = Rc::new(Signal::default());
        self.acceptors.borrow_mut().push(closed.clone());
        let (connections, listener) = (self.connections.clone(), Arc::new(listener));
        let accepting: Task<()> = match listener.protocol {
            ClientProtocol::Wire => Box::pin(listen::accept::<WireAdapter>(
                connections,
                socket,
                listener,
                tls,
            )),
            ClientProtocol::Kafka => Box::pin(listen::accept::<KafkaAdapter>(
                connections,
                socket,
                listener,
                tls,
            )),
            ClientProtocol::RocketMq => Box::pin(listen::accept::<Remoting>(
                connections,
                socket,
                listener,
                tls,
            )),
            ClientProtocol::RocketMqGrpc => Box::pin(listen::accept_http2::<GrpcService>(
                connections,
                socket,
                listener,
                tls,
            )),
        };
        let task = async move { or(closed.wait(), accepting).await };
        // So that a storm of new connections gives way to those that are being served.
        self.shard
            .host()
            .spawn_in(Class::Background, Box::pin(task));
    }

    pub fn stop_admission(&self) {
        self.acceptors
            .take()
            .iter()
            .for_each(|closed| closed.raise());
        self.connections.stop();
    }

    /// Waits until `count` is zero or `deadline` has come, and returns what is left.
    pub async fn drain(&self, deadline: Instant, count: impl Fn(&Self) -> usize) -> usize {
        while count(self) > 0 && Instant::now() < deadline {
            self.shard.host().sleep(Duration::from_millis(1)).await;
        }
        count(self)
    }
}
