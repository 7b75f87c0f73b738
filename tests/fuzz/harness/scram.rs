//! A client's two SCRAM messages, with a NUL between them.

use millrace_shards::{Hash, Scram};

pub fn run(input: &[u8]) -> bool {
    let mut messages = input.splitn(2, |byte| *byte == 0);
    let first = messages.next().unwrap_or_default();
    let Some((exchange, reply)) = Scram::begin(Hash::Sha256, first, |_| (None, [7; 16])) else {
        return false;
    };
    // `$` stands for the nonce, which no mutation could guess.
    let nonce = reply.split(',').next().unwrap().as_bytes();
    let pieces = messages
        .next()
        .unwrap_or_default()
        .split(|byte| *byte == b'$');
    let last = Vec::from_iter(pieces).join(nonce);
    assert!(exchange.finish(&last).is_none(), "nobody has logged in");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let last = format!("c=biws,$,p={}=", "A".repeat(43));
    let firsts = [
        "n,,n=ann,r=abc",
        "y,,n=a=2Cb=3D,r=x,tokenauth=false",
        "n,a=ann,n=ann,r=abc",
    ];
    firsts
        .map(|first| format!("{first}\0{last}").into_bytes())
        .into()
}
