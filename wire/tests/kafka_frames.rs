//! The table of Kafka requests agrees with the codec crate, and whatever passes it decodes in
//! bounded memory. This is a binary of its own because it counts allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bytes::Bytes;
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request as Message};
use millrace_wire::kafka::{
    APIS, Api, ELEMENT_BYTES, ELEMENTS_MAX, Field, FrameError, Kind, Request, key,
};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Whether the crate can decode `body`, which is left at what it did not read.
fn decode(api: &Api, version: i16, body: &mut Bytes) -> bool {
    macro_rules! try_each {
        ($($request:ident)+) => {{$(
            if api.key == $request::KEY {
                assert_eq!(api.is_flexible(version), $request::header_version(version) == 2);
                return $request::decode(body, version).is_ok();
            }
        )+}};
    }
    include!("lists/kafka_requests.rs");
    panic!("add {} to that list", api.name);
}

/// Makes a random request in the layout that the table gives.
struct Maker<'a> {
    rng: &'a mut Rng,
    version: i16,
    flexible: bool,
    frame: Vec<u8>,
}

impl Maker<'_> {
    fn frame(api: &Api, version: i16, rng: &mut Rng) -> Vec<u8> {
        let mut maker = Maker {
            rng,
            version,
            flexible: api.is_flexible(version),
            frame: vec![0; 14],
        };
        maker.structure(&[]);
        maker.structure(api.fields);
        maker.frame
    }

    fn structure(&mut self, fields: &[Field]) {
        for field in fields {
            if field.is_in(self.version) {
                self.value(field.kind);
            }
        }
        if self.flexible {
            let tags: &[u8] = if self.rng.u8(..8) == 0 {
                &[1, 9, 1, 7]
            } else {
                &[0]
            };
            self.frame.extend(tags);
        }
    }

    fn value(&mut self, kind: Kind) {
        match kind {
            Kind::Fixed(bytes) => self.frame.extend((0..bytes).map(|_| self.rng.u8(..))),
            Kind::String => (0..self.length(2)).for_each(|_| self.frame.push(b'a')),
            Kind::Bytes => (0..self.length(4)).for_each(|_| self.frame.push(0xff)),
            Kind::Values(kind) => (0..self.length(4)).for_each(|_| self.value(*kind)),
            Kind::Structs(fields) => (0..self.length(4)).for_each(|_| self.structure(fields)),
        }
    }

    fn length(&mut self, width: usize) -> u32 {
        let length = self.rng.u32(..5);
        match self.flexible {
            true => self.frame.push(length as u8 + 1),
            false => self.frame.extend(&length.to_be_bytes()[4 - width..]),
        }
        length
    }
}

fn versions() -> impl Iterator<Item = (&'static Api, i16)> {
    APIS.iter()
        .flat_map(|api| (0..=api.version_max).map(move |version| (api, version)))
}

/// Decodes what passed the walk, and checks the memory that it took.
fn decode_within_bound(api: &Api, version: i16, request: Request<'_>) -> Option<usize> {
    let mut body = Bytes::copy_from_slice(request.body);
    let before = ALLOCATED.get();
    let decoded = decode(api, version, &mut body);
    let allocated = ALLOCATED.get() - before;
    // An error may carry a backtrace.
    let fixed_bytes = if decoded { 64 } else { 32 << 10 };
    let bound = fixed_bytes + request.elements * ELEMENT_BYTES;
    assert!(
        allocated <= bound,
        "{} {version}: {allocated} > {bound}",
        api.name
    );
    decoded.then_some(body.len())
}

#[test]
fn the_table_and_the_crate_agree_on_every_advertised_version() {
    let mut rng = Rng::with_seed(1);
    for (api, version) in versions() {
        for _ in 0..40 {
            let mut frame = Maker::frame(api, version, &mut rng);
            let short = Request::parse(api, version, &frame[..frame.len() - 1]);
            assert!(short.is_err(), "{} {version}", api.name);
            frame.extend(b"trailing");
            let request = Request::parse(api, version, &frame).unwrap();
            let unread = decode_within_bound(api, version, request);
            assert_eq!(unread, Some(0), "{} {version}", api.name);
        }
    }
}

#[test]
fn a_damaged_request_is_refused_or_decodes_in_bounded_memory() {
    let lies: [&[u8]; 6] = [
        &[0x7f, 0xff, 0xff, 0xff],
        &[0xff, 0xff, 0xff, 0xff],
        &[0xff, 0xff, 0xff, 0xff, 0x0f],
        &[0x80, 0x80, 0x80, 0x80, 0x80],
        &[0, 0, 0, 9],
        &[0],
    ];
    let mut rng = Rng::with_seed(2);
    let (mut passed, mut refused) = (0, 0);
    for (api, version) in versions() {
        for _ in 0..500 {
            let mut frame = Maker::frame(api, version, &mut rng);
            for _ in 0..rng.usize(1..4) {
                let (at, byte) = (rng.usize(12..frame.len()), [rng.u8(..)]);
                let lie = if rng.bool() {
                    lies[rng.usize(..lies.len())]
                } else {
                    &byte
                };
                let replaced = if rng.bool() { lie.len() } else { 1 };
                frame.splice(at..(at + replaced).min(frame.len()), lie.iter().copied());
            }
            match Request::parse(api, version, &frame) {
                Ok(request) => passed += decode_within_bound(api, version, request).iter().count(),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(
        passed > 5000 && refused > 5000,
        "{passed} passed, {refused} were refused"
    );
}

#[test]
fn a_request_has_at_most_so_many_elements() {
    let (_, api) = Api::find(key::DELETE_GROUPS).unwrap();
    let elements = |count: usize| {
        let mut frame = vec![0; 14];
        frame.extend((count as u32).to_be_bytes());
        frame.resize(frame.len() + 2 * count, 0);
        Request::parse(api, 0, &frame).map(|request| request.elements)
    };
    assert_eq!(elements(ELEMENTS_MAX), Ok(ELEMENTS_MAX));
    assert_eq!(elements(ELEMENTS_MAX + 1), Err(FrameError::TooManyElements));
}
