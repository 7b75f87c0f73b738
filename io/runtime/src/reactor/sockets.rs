//! Which sockets are ready. Each is added to one epoll once, and costs nothing while it is idle.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use slab::Slab;

use crate::signal::Signal;

/// For one poll. The kernel takes about a third of a millisecond over them.
const EVENTS_MAX: usize = 1024;

/// What the epoll has reported of one socket. Its owner lowers a signal once it has used that up.
#[derive(Default)]
pub(crate) struct Watch {
    pub readable: Signal,
    pub writable: Signal,
    /// The end of the stream or urgent data may follow a short read, with no further event.
    pub may_read_short: Cell<bool>,
    key: usize,
}

pub(crate) struct Sockets {
    epoll: OwnedFd,
    watches: RefCell<Slab<Rc<Watch>>>,
    events: Cell<Vec<Event>>,
}

impl Sockets {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            watches: RefCell::default(),
            events: Cell::new(Vec::with_capacity(EVENTS_MAX)),
        })
    }

    /// What is ready already is reported at the next poll.
    pub fn add(&self, socket: BorrowedFd<'_>) -> io::Result<Rc<Watch>> {
        use EventFlags as Flags;
        let mut watches = self.watches.borrow_mut();
        let key = watches.vacant_key();
        let flags = Flags::IN | Flags::OUT | Flags::RDHUP | Flags::PRI | Flags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(key as u64), flags)?;
        let watch = Rc::new(Watch {
            key,
            ..Watch::default()
        });
        watches.insert(watch.clone());
        Ok(watch)
    }

    /// Closing is not enough: the epoll keeps a socket for as long as any duplicate is open.
    pub fn remove(&self, socket: BorrowedFd<'_>, watch: &Watch) {
        epoll::delete(&self.epoll, socket).expect("a watched socket is in the epoll");
        self.watches.borrow_mut().remove(watch.key);
    }

    pub(super) fn poll(&self) {
        use EventFlags as Flags;
        let mut events = self.events.take();
        let at_once = Some(&Timespec::default());
        // After an interruption, the events are there for the next poll.
        _ = epoll::wait(&self.epoll, spare_capacity(&mut events), at_once);
        for Event { flags, data, .. } in events.drain(..) {
            let Some(watch) = self.watches.borrow().get(data.u64() as usize).cloned() else {
                continue;
            };
            let unusual = Flags::RDHUP | Flags::HUP | Flags::ERR | Flags::PRI;
            if flags.intersects(unusual) {
                watch.may_read_short.set(true);
            }
            if flags.intersects(Flags::IN | unusual) {
                watch.readable.raise();
            }
            if flags.intersects(Flags::OUT | Flags::HUP | Flags::ERR) {
                watch.writable.raise();
            }
        }
        self.events.set(events);
    }
}

impl AsFd for Sockets {
    /// It is readable while a poll would find something.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
