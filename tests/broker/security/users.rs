//! Users: logging in, the commands that change them, and where they are kept.

use millrace_client::blocking::Client;
use millrace_client::{Credentials, UserOptions};

use super::{assert_refused, config, connect, log_in, start, token_of, with_users};
use crate::support::command::{AUTH, LIST};
use crate::support::payload::request_line;
use crate::support::{
    Batch, Broker, Cluster, Exit, Setup, assert_mentions, eventually, files_under, millrace, run,
};

fn cli(broker: &Broker, user: Option<(&str, &str)>, line: &str, input: &str) -> Exit {
    let mut command = millrace(&Vec::from_iter(line.split(' ')));
    command.args(["--server", &broker.address().to_string()]);
    if let Some((name, token)) = user {
        command
            .env("MILLRACE_USER", name)
            .env("MILLRACE_TOKEN", token);
    }
    run(command, input.as_bytes())
}

fn can_log_in(broker: &Broker, user: &str, token: &str) -> bool {
    let line = format!("principal={user} token={token}");
    broker.client().call(AUTH, request_line(&line)).is_ok()
}

#[test]
fn commands_manage_users_who_outlive_a_crash_and_whose_tokens_are_kept_nowhere() {
    let broker = Setup::new().set("logging.level", "trace").start();
    let first = cli(
        &broker,
        None,
        "user add ann --permissions group",
        "s3cret-0\n",
    );
    assert_mentions(first.failure(), &["admin"]);
    cli(
        &broker,
        None,
        "user add root --permissions *",
        "s3cret-1\r\n",
    )
    .success();
    assert_mentions(
        cli(&broker, None, "topic list", "").failure(),
        &["authentication_required"],
    );

    let root = Some(("root", "s3cret-1"));
    let generated = cli(
        &broker,
        root,
        "user add ann --permissions group --generate",
        "",
    )
    .success();
    let ann = Some(("ann", generated.trim()));
    assert_mentions(
        cli(&broker, ann, "user passwd root", "s3cret-2").failure(),
        &["NOT_AUTHORIZED"],
    );
    cli(&broker, ann, "user passwd ann", "s3cret-3").success();
    cli(
        &broker,
        root,
        "user alter ann --permissions topic.read --write-quota 1MiB/s",
        "",
    )
    .success();
    cli(&broker, root, "user add bob", "s3cret-4").success();
    cli(&broker, root, "user remove bob", "").success();
    assert_mentions(
        cli(&broker, root, "user remove root", "").failure(),
        &["admin"],
    );
    assert!(!can_log_in(&broker, "s3cret-5", "root"));

    let logs = broker.logs();
    let setup = broker.kill();
    let broker = setup.start();
    let listed = cli(&broker, root, "user list", "").success();
    assert_mentions(&listed, &["ann   topic.read", "1.0 MiB/s", "root  admin,"]);
    let tokens = [
        ("ann", "s3cret-3"),
        ("ann", generated.trim()),
        ("bob", "s3cret-4"),
    ];
    assert_eq!(
        tokens.map(|(user, token)| can_log_in(&broker, user, token)),
        [true, false, false]
    );
    let texts = [logs, broker.logs(), broker.metrics(), listed].map(String::into_bytes);
    broker.stop();
    let files = files_under(setup.dir())
        .into_iter()
        .map(|it| std::fs::read(it).unwrap());
    for bytes in files.chain(texts) {
        assert!(memchr::memmem::find(&bytes, b"s3cret").is_none());
    }
}

#[test]
fn failed_logins_are_slowed_counted_and_logged_and_right_ones_are_cached() {
    let broker = start();
    let began = std::time::Instant::now();
    assert!(!can_log_in(&broker, "root", "wrong"));
    assert!(began.elapsed().as_millis() >= 100);
    broker.wait_for_log("a login failed");
    let mut wrong = config(&broker, None);
    wrong.credentials = Some(Credentials::new("root", "s3cret"));
    assert!(!format!("{wrong:?}").contains("s3cret"));
    assert_refused(Client::connect(wrong), "authentication_failed");
    assert_eq!(broker.metric("millrace_failed_logins_total"), 2.0);

    let inline = format!("principal=root auth_token={}", token_of("root"));
    for _ in 0..30 {
        let mut client = broker.client();
        client.ok(LIST, &inline);
        client.ok(LIST, "");
    }
    assert_eq!(
        broker.client().error(LIST, "principal=root").code,
        "invalid_auth"
    );
    // The two failures, and one success on each shard.
    assert!(broker.metric("millrace_token_hashes_total") <= 4.0);
}

#[test]
fn a_new_token_or_a_removal_ends_open_logins() {
    let broker = start();
    let root = connect(&broker, "root");
    for change in [Client::remove_user, |root: &Client, name: &str| {
        root.set_user_token(name, "new")
    }] {
        root.add_user("ann", &token_of("ann"), &UserOptions::permitting(["*"]))
            .unwrap();
        let mut ann = log_in(broker.client(), "ann");
        change(&root, "ann").unwrap();
        assert_eq!(ann.error(LIST, "").code, "authentication_required");
    }
    assert_refused(root.remove_user("root"), "user_change_rejected");
    assert_refused(root.remove_user("nobody"), "user_not_found");
    assert_refused(
        root.add_user("ann", "x", &UserOptions::default()),
        "user_already_exists",
    );
}

#[test]
fn a_configured_user_follows_its_file() {
    let setup = start().stop();
    let broker = with_users(setup, &[("other", "*")]).start();
    assert!(!can_log_in(&broker, "root", &token_of("root")));
    assert!(can_log_in(&broker, "other", &token_of("other")));
    let setup = broker.stop();
    std::fs::write(setup.dir().join("other.token"), "\n").unwrap();
    assert_mentions(&setup.refusal(), &["security.users", "other", "token_file"]);
    let pasted = setup
        .clone()
        .set_toml("security.users", "[{ name = 'a', token = s3cret }]");
    assert!(!pasted.refusal().contains("s3cret"));
    setup
        .unset("security.users")
        .start()
        .client()
        .assert_usable();
}

#[test]
fn tokens_in_clear_beyond_loopback_are_warned_of() {
    assert!(!start().logs().contains("in clear"));
    let setup = with_users(Setup::new(), &[("root", "*")]);
    let setup = setup
        .set("broker.listen", "0.0.0.0:0")
        .set("broker.advertise", "localhost");
    setup.start().wait_for_log("in clear");
}

#[test]
fn users_are_replicated_and_outlive_the_node_that_made_them() {
    let mut cluster = Cluster::start(3);
    let anonymous = Client::connect(config(cluster.node(1), None)).unwrap();
    anonymous
        .add_user("root", &token_of("root"), &UserOptions::permitting(["*"]))
        .unwrap();
    cluster.kill(1);
    for id in [2, 3] {
        eventually("the user", || {
            can_log_in(cluster.node(id), "root", &token_of("root"))
        });
    }
    connect(cluster.node(2), "root")
        .add_user("ann", "new", &UserOptions::default())
        .unwrap();
    cluster.boot(1);
    eventually("the later user", || {
        can_log_in(cluster.node(1), "ann", "new")
    });
}

#[test]
fn a_node_that_missed_the_first_user_serves_nobody_until_it_has_caught_up() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    cluster.stop(3);
    let anonymous = Client::connect(config(cluster.node(1), None)).unwrap();
    anonymous
        .add_user("root", &token_of("root"), &UserOptions::permitting(["*"]))
        .unwrap();
    (1..=2).for_each(|id| cluster.kill(id));
    cluster.boot(3);
    let mut client = cluster.node(3).client();
    let mut publish = || {
        client
            .try_publish(&Batch::of("t", 0, ["m"]))
            .unwrap_err()
            .code
    };
    assert_eq!(publish(), "cluster_not_available");
    cluster.boot(1);
    eventually("the user to be known", || {
        publish() == "authentication_required"
    });
}

#[test]
fn guesses_on_many_connections_are_judged_one_at_a_time() {
    for is_cached in [true, false] {
        let broker = with_users(Setup::new().shards(1), &[("root", "*")]).start();
        assert!(!is_cached || can_log_in(&broker, "root", &token_of("root")));
        let began = std::time::Instant::now();
        let _guessers = [(); 4].map(|()| {
            let mut client = broker.client();
            client.send(AUTH, "principal=root token=wrong");
            client
        });
        eventually("four failures", || {
            broker.metric("millrace_failed_logins_total") == 4.0
        });
        assert!(began.elapsed().as_millis() >= 100 + 200 + 400);
    }
}

#[test]
fn a_token_file_saved_on_windows_is_read() {
    let users = [("root", "*"), ("writer", "topic.write")];
    let broker = with_users(Setup::new(), &users).start();
    log_in(broker.client(), "root").create("t", 1);
    let path = broker.setup().dir().join("writer.token");
    let produce = |token: &[u8]| {
        std::fs::write(&path, token).unwrap();
        let login = ["--user", "writer", "--token-file", path.to_str().unwrap()];
        broker.cli(&[&["produce", "t"][..], &login].concat(), b"m")
    };
    let text = format!("\u{feff}{}\r\n", token_of("writer"));
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    produce(text.as_bytes()).success();
    produce(&utf16).success();
    assert!(produce(&utf16[2..]).failure().contains("save it as UTF-8"));
}
