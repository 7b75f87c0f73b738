//! A small owner for the log, and a lane that drives it as one Raft voter would.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::*;
use millrace_runtime::sim::{Process, Sim, SimDisk};
use millrace_runtime::{Host, disk};
use serde::{Deserialize, Serialize};

pub const DIR: &str = "/lane";
/// The index of a state that a repair wrote, which may have passed over entries.
pub const REPAIRED: u64 = 1 << 60;
pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub offset: u64,
    pub key: Option<u32>,
    /// A tombstone has none.
    pub value: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Define {
        stream: u64,
        retention_ms: Option<u64>,
        tombstone_ms: Option<u64>,
    },
    Append {
        stream: u64,
        append_ms: i64,
        timestamp: i64,
        records: Vec<Record>,
    },
    Trim {
        stream: u64,
        start_offset: u64,
    },
    Delete {
        stream: u64,
    },
    Compact {
        stream: u64,
        end_offset: u64,
        tombstone_end: u64,
    },
}

impl Command {
    pub fn encode(&self) -> Bytes {
        postcard::to_stdvec(self).unwrap().into()
    }

    pub fn decode(data: &[u8]) -> Self {
        postcard::from_bytes(data).unwrap()
    }

    /// A first record's value of `producer` or `producer first_offset is_abort`, after a `#`, makes
    /// an append part of a transaction or its marker.
    pub fn role(self) -> Role {
        let first = self.records().into_iter().next().and_then(|it| it.value);
        let words = first.as_ref().and_then(|it| it.strip_prefix('#'));
        let numbers = words.map(|it| Vec::from_iter(it.split(' ').map(|it| it.parse().unwrap())));
        match numbers.as_deref() {
            Some(&[producer]) => Role::Transactional { producer },
            Some(&[producer, first_offset, is_abort]) => Role::Marker {
                producer,
                first_offset: first_offset as u64,
                is_abort: is_abort == 1,
            },
            _ => Role::Plain,
        }
    }

    pub fn records(self) -> Vec<Record> {
        match self {
            Self::Append { records, .. } => records,
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub rule: StreamRule,
    pub next_offset: u64,
    pub bytes: u64,
    pub tombstone_end: u64,
    pub last_abort: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub index: u64,
    pub stream_max: u64,
    pub streams: BTreeMap<u64, Stream>,
}

impl State {
    pub fn apply(&mut self, entry: &Entry) -> Option<StreamPosition> {
        assert!(
            entry.index == self.index + 1 || self.index == REPAIRED,
            "entries come in order"
        );
        self.index = entry.index;
        match Command::decode(&entry.data) {
            Command::Define {
                stream,
                retention_ms,
                tombstone_ms,
            } => {
                let compaction = tombstone_ms.map(|tombstone_ms| Compaction {
                    tombstone_ms,
                    end_offset: u64::MAX,
                });
                let rule = StreamRule {
                    stream,
                    start_offset: 0,
                    retention_ms,
                    compaction,
                };
                self.streams.insert(
                    stream,
                    Stream {
                        rule,
                        next_offset: 0,
                        bytes: 0,
                        tombstone_end: if tombstone_ms == Some(0) { u64::MAX } else { 0 },
                        last_abort: None,
                    },
                );
                if stream < SIDE_STREAMS {
                    self.stream_max = self.stream_max.max(stream);
                }
            }
            Command::Append {
                stream,
                append_ms,
                timestamp,
                records,
            } => {
                let (state, last_offset) = (self.streams.get_mut(&stream)?, records.last()?.offset);
                state.next_offset = last_offset + 1;
                if let Role::Marker { is_abort: true, .. } = Command::decode(&entry.data).role() {
                    state.last_abort = Some(last_offset);
                }
                state.bytes += entry.data.len() as u64;
                let (timestamp_max, stream_bytes) = (timestamp, state.bytes);
                return Some(StreamPosition {
                    stream,
                    last_offset,
                    append_ms,
                    timestamp_max,
                    stream_bytes,
                });
            }
            Command::Trim {
                stream,
                start_offset,
            } => self.streams.get_mut(&stream)?.rule.start_offset = start_offset,
            Command::Compact {
                stream,
                end_offset,
                tombstone_end,
            } => {
                let state = self.streams.get_mut(&stream)?;
                state.tombstone_end = tombstone_end;
                state.rule.compaction = Some(Compaction {
                    tombstone_ms: 0,
                    end_offset,
                });
            }
            Command::Delete { stream } => drop(self.streams.remove(&stream)),
        }
        None
    }
}

#[derive(Default)]
pub struct Machine(pub RefCell<State>, RefCell<Vec<KeyRow>>);

/// The rows of an entry. Those of keys that divide by three outlive their records.
pub fn rows_of(entry: &Entry) -> Vec<KeyRow> {
    let Command::Append {
        stream, records, ..
    } = Command::decode(&entry.data)
    else {
        return Vec::new();
    };
    let row = |record: &Record| {
        Some(KeyRow {
            stream,
            key: record.key?.into(),
            order: record.offset,
            offset: record.offset,
            value: record.offset * 3,
            kind: match record.key? % 3 {
                0 => RowKind::Head,
                _ => RowKind::Record,
            },
        })
    };
    records.iter().filter_map(row).collect()
}

fn with_key<T>(record: &Record, visit: impl FnOnce(RecordKey<'_>) -> T) -> T {
    let key = record.key.map(u32::to_le_bytes);
    let key = key.as_ref().map(|key| &key[..]);
    visit(RecordKey {
        offset: record.offset,
        key,
        is_tombstone: record.value.is_none(),
    })
}

impl Owner for Machine {
    fn restore(&self, chunk: &[u8]) -> Result<(), OwnerError> {
        let mut part: State = postcard::from_bytes(chunk)?;
        part.streams.append(&mut self.0.borrow_mut().streams);
        self.0.replace(part);
        Ok(())
    }

    fn replay(&self, entry: &Entry) -> Result<Option<StreamPosition>, OwnerError> {
        let place = self.0.borrow_mut().apply(entry);
        self.1.replace(place.map_or(Vec::new(), |_| rows_of(entry)));
        Ok(place)
    }

    fn take_rows(&self, take: &mut dyn FnMut(KeyRow)) {
        self.1.take().into_iter().for_each(take);
    }

    fn freeze(&self) -> StateSnapshot {
        let State {
            index,
            stream_max,
            streams,
        } = self.0.borrow().clone();
        let rules = streams.values().map(|stream| stream.rule).collect();
        let parts = streams
            .into_iter()
            .map(|stream| [stream].into())
            .chain([BTreeMap::new()]);
        let encode = move |streams| {
            postcard::to_stdvec(&State {
                index,
                stream_max,
                streams,
            })
            .unwrap()
        };
        StateSnapshot {
            chunks: Box::new(parts.map(encode)),
            liveness: Box::pin(std::future::ready(Liveness {
                ranges: Vec::new(),
                stream_max,
                streams: rules,
            })),
        }
    }

    fn compactable(&self) -> &dyn Compactable {
        self
    }
}

impl Compactable for Machine {
    fn bounds(&self) -> Vec<Bounds> {
        let bounds = |stream: &Stream| {
            Some(Bounds {
                stream: stream.rule.stream,
                end_offset: stream.rule.compaction?.end_offset,
                tombstone_end: stream.tombstone_end,
            })
        };
        self.0
            .borrow()
            .streams
            .values()
            .filter_map(bounds)
            .collect()
    }

    /// It remembers none, so the cleaner has to find every marker.
    fn aborts(&self, stream: u64) -> Aborts {
        Aborts {
            known: Vec::new(),
            forgotten_through: self
                .0
                .borrow()
                .streams
                .get(&stream)
                .and_then(|it| it.last_abort),
        }
    }

    fn role(&self, data: &[u8]) -> Role {
        Command::decode(data).role()
    }

    fn keys<'a>(
        &'a self,
        data: &'a [u8],
        visit: &'a mut dyn FnMut(RecordKey<'_>),
    ) -> Paced<'a, ()> {
        Command::decode(data)
            .records()
            .iter()
            .for_each(|record| with_key(record, &mut *visit));
        Box::pin(async { Ok(()) })
    }

    fn retain<'a>(
        &'a self,
        data: &'a [u8],
        keep: &'a mut dyn FnMut(RecordKey<'_>) -> bool,
    ) -> Paced<'a, Retained> {
        Box::pin(async move {
            let mut command = Command::decode(data);
            let Command::Append { records, .. } = &mut command else {
                return Ok(Retained::All);
            };
            let before = records.len();
            records.retain(|record| with_key(record, &mut *keep));
            Ok(match records.len() {
                0 => Retained::Nothing,
                left if left == before => Retained::All,
                _ => Retained::Part(command.encode()),
            })
        })
    }
}

/// A machine with a disk, and the options that its lane is opened with.
type Wrapper = fn(Rc<dyn Host>, Rc<dyn disk::Disk>) -> Rc<dyn disk::Disk>;

pub struct Rig {
    pub sim: Sim,
    pub disk: SimDisk,
    pub options: LogOptions,
    /// What `may_grow` allows.
    pub size_max: Rc<Cell<u64>>,
    /// What a lane is given in place of the bare disk.
    pub wrap: Wrapper,
}

impl Rig {
    pub fn new(seed: u64, segment_bytes: u64) -> Self {
        let (sim, size_max) = (Sim::new(seed), Rc::new(Cell::new(u64::MAX)));
        let limit = size_max.clone();
        let options = LogOptions {
            store_id: 7,
            lane: 3,
            segment_bytes,
            flushes_in_flight: 2,
            flush_bytes_max: 16 << 10,
            memory_bytes: 256 << 10,
            zero_ahead: false,
            may_grow: Rc::new(move |bytes| bytes <= limit.get()),
        };
        Self {
            disk: SimDisk::new(&sim),
            sim,
            options,
            size_max,
            wrap: |_, disk| disk,
        }
    }

    /// Another machine with a copy of this one's files.
    pub fn fork(&self, seed: u64) -> Self {
        let rig = Self::new(seed, self.options.segment_bytes);
        Self {
            disk: self.disk.copy(&rig.sim),
            options: self.options.clone(),
            ..rig
        }
    }

    pub async fn start(&self, process: &Process, is_new: bool) -> Result<Lane, OpenError> {
        let (host, disk, options) = (process.host(), self.disk.disk(), self.options.clone());
        let disk = (self.wrap)(host.clone(), disk);
        let machine = Rc::new(Machine::default());
        let mut cut = None;
        let (log, recovered) = if is_new {
            Log::create(host.clone(), disk, DIR.into(), options, machine.clone()).await?
        } else {
            let note = async |noted| {
                cut = Some(noted);
                Ok(())
            };
            Log::open_reporting_torn_tail(
                host.clone(),
                disk,
                DIR.into(),
                options,
                machine.clone(),
                note,
            )
            .await?
        };
        let index = std::mem::replace(&mut machine.0.borrow_mut().index, recovered.applied_index);
        assert!(index == recovered.applied_index || index == REPAIRED);
        let mut lane = Lane {
            planned: State::default(),
            waiting: recovered.unapplied.iter().cloned().collect(),
            hard_state: HardState {
                term: recovered.hard_state.term + 1,
                ..recovered.hard_state
            },
            written: WriteId(0),
            process: process.clone(),
            log,
            host,
            machine,
            recovered,
            cut,
        };
        lane.void_from(u64::MAX);
        Ok(lane)
    }

    pub fn create(&self) -> Lane {
        let process = self.disk.boot();
        process.block_on(self.start(&process, true)).unwrap()
    }

    /// Opens the lane, and commits what it finds uncommitted.
    pub fn open(&self) -> Result<Lane, OpenError> {
        let process = self.disk.boot();
        let mut lane = process.block_on(self.start(&process, false))?;
        lane.apply_through(u64::MAX);
        Ok(lane)
    }

    pub fn idle(&self, seconds: u64) {
        self.sim.run_for(Duration::from_secs(seconds));
    }

    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let files = self.disk.files().into_iter();
        files
            .filter(|path| path.extension().is_some_and(|own| own == extension))
            .collect()
    }

    /// The segment and position at which `text` is stored.
    pub fn locate(&self, text: &str) -> Option<(PathBuf, u64)> {
        self.files("segment").into_iter().find_map(|path| {
            let bytes = self.disk.read_file(&path);
            let at = bytes
                .windows(text.len())
                .position(|window| window == text.as_bytes())?;
            Some((path, at as u64))
        })
    }
}

/// The value that tests store at an offset: unlike any other, and about `bytes` long.
pub fn value(stream: u64, offset: u64, bytes: usize) -> String {
    let name = format!("<{stream}:{offset}>");
    let filler = "x".repeat(bytes.saturating_sub(name.len()));
    name + &filler
}

pub struct Lane {
    pub process: Process,
    pub host: Rc<dyn Host>,
    pub log: Log,
    pub machine: Rc<Machine>,
    pub recovered: Recovered,
    pub cut: Option<TornTail>,
    /// The state once everything proposed is applied.
    pub planned: State,
    pub waiting: VecDeque<Entry>,
    pub hard_state: HardState,
    written: WriteId,
}

impl Lane {
    pub fn propose(&mut self, commands: &[Command]) -> Vec<Entry> {
        let mut entries = Vec::new();
        for command in commands {
            let entry = Entry {
                index: self.planned.index + 1,
                term: self.hard_state.term,
                kind: 1,
                data: command.encode(),
            };
            self.planned.apply(&entry);
            entries.push(entry);
        }
        self.waiting.extend(entries.iter().cloned());
        self.written = self.log.append(entries.iter().cloned(), self.hard_state);
        entries
    }

    /// Has the next proposal take the place of the waiting entries from `index` on.
    pub fn void_from(&mut self, index: u64) {
        self.waiting.retain(|entry| entry.index < index);
        self.planned = self.machine.0.borrow().clone();
        for entry in &self.waiting {
            self.planned.apply(entry);
        }
    }

    pub fn next_append(
        &self,
        stream: u64,
        records: impl IntoIterator<Item = (Option<u32>, Option<usize>)>,
    ) -> Command {
        let first = self.planned.streams[&stream].next_offset;
        let record = |(offset, (key, bytes)): (u64, (_, Option<usize>))| Record {
            offset,
            key,
            value: bytes.map(|bytes| value(stream, offset, bytes)),
        };
        let records = (first..).zip(records).map(record).collect();
        Command::Append {
            stream,
            append_ms: self.host.wall_ms(),
            timestamp: (first * 7919 % 1009) as i64,
            records,
        }
    }

    pub async fn durable(&self) -> Result<(), Failure> {
        let seen = WriteId(self.written.0.saturating_sub(1));
        if self.written.0 > 0 {
            poll_fn(|cx| self.log.poll_durable(seen, cx)).await?;
        }
        Ok(())
    }

    pub fn apply_through(&mut self, index: u64) {
        while let Some(entry) = self.waiting.pop_front_if(|entry| entry.index <= index) {
            let place = self.machine.replay(&entry).unwrap();
            self.log.applied(&entry, place);
            self.hard_state.commit = entry.index;
        }
        self.log.set_commit(self.hard_state.commit);
    }

    /// Makes one command durable, and applies it.
    pub fn commit(&mut self, command: Command) {
        self.propose(&[command]);
        self.process.block_on(self.durable()).unwrap();
        self.apply_through(u64::MAX);
    }

    pub fn define(&mut self, stream: u64, retention_ms: Option<u64>, tombstone_ms: Option<u64>) {
        self.commit(Command::Define {
            stream,
            retention_ms,
            tombstone_ms,
        });
    }

    /// Commits one keyless record, once the log is not busy. Returns false if it is full.
    pub fn put(&mut self, stream: u64, bytes: usize) -> bool {
        self.process.block_on(poll_fn(|cx| {
            let _ = self.log.poll_durable(WriteId(u64::MAX), cx);
            if self.log.backpressure() == Backpressure::Busy {
                std::task::Poll::Pending
            } else {
                std::task::Poll::Ready(())
            }
        }));
        let is_open = self.log.backpressure() == Backpressure::Open;
        if is_open {
            self.commit(self.next_append(stream, [(None, Some(bytes))]));
        }
        is_open
    }

    pub fn close(self) {
        self.process.block_on(self.log.close()).unwrap();
    }

    /// Every record of a stream from its start.
    pub async fn scan(&self, stream: u64) -> Result<Vec<Record>, ReadError> {
        let start_offset = self.machine.0.borrow().streams[&stream].rule.start_offset;
        let (mut found, mut from) = (Vec::new(), start_offset);
        while let Some(at) = self
            .log
            .find(stream, from, Find::Timestamp(i64::MIN))
            .await?
            .at
        {
            let entries = self.log.read(stream, from, 24 << 10).await?;
            found.extend(
                entries
                    .iter()
                    .flat_map(|data| Command::decode(data).records())
                    .filter(|record| record.offset >= from),
            );
            // Compaction can leave an entry whose records all lie before `from`.
            from = found
                .last()
                .map_or(0, |record: &Record| record.offset)
                .max(at.last_offset)
                + 1;
        }
        Ok(found)
    }

    pub fn records(&self, stream: u64) -> Vec<Record> {
        self.process.block_on(self.scan(stream)).unwrap()
    }

    /// Checks that a stream holds exactly the values that `put` gave these offsets.
    #[track_caller]
    pub fn assert_holds(&self, stream: u64, offsets: std::ops::Range<u64>, bytes: usize) {
        let records = self.records(stream);
        let found: Vec<_> = records.iter().map(|record| record.offset).collect();
        assert_eq!(found, offsets.collect::<Vec<_>>());
        assert!(
            records
                .iter()
                .all(|record| record.value == Some(value(stream, record.offset, bytes)))
        );
    }
}
