//! Replacing the cluster's token, certificates and authority while it runs, by the manual's steps.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Config, Record};

use crate::cluster_links::failures;
use crate::support::cluster::TOKEN;
use crate::support::{Authority, Broker, Cluster, PATIENCE, Setup, assert_mentions, eventually};

const NEW_TOKEN: &str = "the-token-that-comes-next";
const TOKEN_FILE: &str = "cluster.token";
const NEXT_FILE: &str = "cluster.token.next";
const RELOADS: &str = "millrace_peer_reloads_total";
const PARTITIONS: u64 = 3;

/// A change to one node's files.
type Edit<'a> = &'a (dyn Fn(&Setup) + Sync);

fn write(setup: &Setup, name: &str, contents: impl AsRef<[u8]>) {
    std::fs::write(setup.dir().join(name), contents).unwrap();
}

fn promote_next_token(setup: &Setup) {
    std::fs::rename(setup.dir().join(NEXT_FILE), setup.dir().join(TOKEN_FILE)).unwrap();
}

fn issue(setup: &Setup, authority: &Authority) {
    let (certificate, key) = authority.issue(&setup.host());
    write(setup, "cluster.tls_cert", certificate);
    write(setup, "cluster.tls_key", key);
}

/// Changes a node's files, and waits until it uses them.
fn change(node: &Broker, edit: impl Fn(&Setup)) {
    let before = node.metric(RELOADS);
    edit(&node.setup());
    eventually("a reload", || node.metric(RELOADS) > before);
}

/// Takes each step on one node after another, under writes to every lane. No link may break.
fn rotate_under_load(cluster: &Cluster, steps: &[Edit]) {
    cluster.create("t", PARTITIONS as i32, "");
    cluster.wait_settled();
    let nodes = [1, 2, 3].map(|id| cluster.node(id));
    let broken = || nodes.map(|node| node.metric("millrace_peer_link_failures_total"));
    let mut config = Config::new(nodes.map(Broker::address));
    config.request_timeout = PATIENCE;
    let client = Client::connect(config).unwrap();
    let producer = client.producer(Default::default()).unwrap();
    let (sent, broken_before) = (AtomicU64::new(0), broken());
    std::thread::scope(|scope| {
        let rotating = scope.spawn(|| {
            for step in steps {
                for node in nodes {
                    change(node, step);
                    let goal = sent.load(Relaxed) + 2 * PARTITIONS;
                    eventually("more writes", || sent.load(Relaxed) >= goal);
                }
            }
            // For longer than a node bears with a link that its credentials no longer allow.
            std::thread::sleep(Duration::from_secs(4));
        });
        while !rotating.is_finished() {
            let number = sent.load(Relaxed);
            let value = number.to_string();
            let record = Record::new(&value).partition((number % PARTITIONS) as u32);
            producer.send("t", record).unwrap().wait().unwrap();
            sent.store(number + 1, Relaxed);
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    assert_eq!(broken(), broken_before);
    for partition in 0..PARTITIONS {
        let numbers = (partition..sent.load(Relaxed)).step_by(PARTITIONS as usize);
        let expected = Vec::from_iter(numbers.map(|number| number.to_string()));
        assert_eq!(cluster.texts("t", partition as i32), expected);
    }
}

/// Starts node 3 again with other files, and sees that the others refuse it for `reason`.
fn assert_shut_out(mut cluster: Cluster, reason: &str, edit: impl Fn(&Setup)) {
    cluster.kill(3);
    edit(cluster.setup(3));
    cluster.boot(3);
    for id in [1, 2] {
        eventually("refusals", || failures(cluster.node(id), reason) >= 10.0);
    }
    let outcast = cluster.node(3);
    assert_eq!(outcast.metric("millrace_peer_links_in"), 0.0);
    assert_eq!(outcast.metric("millrace_peer_links_out"), 0.0);
    assert_eq!(outcast.probe("/ready").0, 503);
}

#[test]
fn the_token_is_replaced_under_load_and_the_old_one_is_then_refused() {
    let cluster = Cluster::start(3);
    let offer = |setup: &Setup| write(setup, NEXT_FILE, NEW_TOKEN);
    rotate_under_load(&cluster, &[&offer, &promote_next_token]);
    let logs = cluster.any().logs();
    assert_mentions(&logs, &["tokens=2", "tokens=1"]);
    assert!(!logs.contains(TOKEN) && !logs.contains(NEW_TOKEN));
    assert_shut_out(cluster, "token", |setup| write(setup, TOKEN_FILE, TOKEN));
}

#[test]
fn the_authority_is_replaced_under_load_and_the_old_one_is_then_refused() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let secure = |_, setup| old.certify(setup).unset("cluster.token_file");
    let cluster = Cluster::start_with(3, secure);
    let trust_both = |setup: &Setup| write(setup, "cluster.tls_ca", old.pem() + &new.pem());
    let renew = |setup: &Setup| issue(setup, &new);
    let trust_new = |setup: &Setup| write(setup, "cluster.tls_ca", new.pem());
    rotate_under_load(&cluster, &[&trust_both, &renew, &trust_new]);
    assert_shut_out(cluster, "tls", |setup| {
        trust_both(setup);
        issue(setup, &old);
    });
}

#[test]
fn links_that_are_open_end_when_their_token_or_authority_is_dropped() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let drop_token = |setup: &Setup| write(setup, TOKEN_FILE, NEW_TOKEN);
    let drop_authority = |setup: &Setup| _ = new.certify(setup.clone());
    let edits: [(_, Edit); 2] = [("token", &drop_token), ("tls", &drop_authority)];
    let shut_out = |reason, edit| {
        // Node 2 changes nothing, and trusts both, so it has no cause to end a link.
        let both = old.pem() + &new.pem();
        let secure = |_, setup| old.certify(setup).with_file("cluster.tls_ca", &both);
        let cluster = Cluster::start_with(2, secure);
        let node = cluster.node(1);
        change(node, edit);
        eventually("the links to end", || {
            node.metric("millrace_peer_links_in") + node.metric("millrace_peer_links_out") == 0.0
        });
        assert!(failures(node, reason) > 0.0);
    };
    std::thread::scope(|scope| {
        for (reason, edit) in edits {
            scope.spawn(move || shut_out(reason, edit));
        }
    });
}

#[test]
fn nodes_that_start_halfway_through_a_change_link_however_their_files_were_saved() {
    let authority = Authority::new("ours");
    let utf16 = |text: &str| {
        let text = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))
    };
    let cluster = Cluster::start_with(2, |id, setup| {
        let setup = authority.certify(setup);
        if id == 1 {
            write(&setup, TOKEN_FILE, format!("\u{feff}{NEW_TOKEN}\r\n"));
        } else {
            write(&setup, NEXT_FILE, utf16(NEW_TOKEN));
            write(&setup, "cluster.tls_ca", utf16(&authority.pem()));
        }
        setup
    });
    let tokens = [1, 2].map(|id| cluster.node(id).metric("millrace_peer_tokens"));
    assert_eq!(tokens, [1.0, 2.0]);
}

#[test]
fn files_that_cannot_work_are_named_once_and_the_old_ones_stay_in_use() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let mut cluster = Cluster::start_with(2, |_, setup| ours.certify(setup));
    let (node, setup) = (cluster.node(1), cluster.setup(1));
    let refuse = |said: &str| {
        node.wait_for_log(said);
        assert_eq!(node.metric(RELOADS), 0.0);
    };
    write(setup, NEXT_FILE, "sesame");
    refuse("in its .next file: the token has 6 bytes");
    write(setup, NEXT_FILE, NEW_TOKEN);
    // The last step of a change of authority, taken too early.
    write(setup, "cluster.tls_ca", theirs.pem());
    refuse("other nodes would refuse it");
    std::fs::remove_file(setup.dir().join(TOKEN_FILE)).unwrap();
    refuse("the file cannot be read");

    cluster.restart(2);
    cluster.wait_writable();
    let node = cluster.node(1);
    assert_eq!(node.metric("millrace_peer_failed_reloads_total"), 3.0);
    assert!(!node.logs().contains("sesame"));
}
