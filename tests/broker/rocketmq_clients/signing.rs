//! A broker that demands signatures, over TLS.

use super::grpc;
use super::server::{ACCESS_KEY, Access, SECRET_KEY, Server};
use super::stage::Stage;

pub fn signatures_and_tls(stage: Stage) {
    let server = &Server::start(stage.rig, Access::Signed);
    // Go's library keeps one setting for TLS in a process.
    let own = stage.is_go().then(|| stage.rig.driver());
    let driver = own.as_ref().unwrap_or(stage.driver);
    let stage = Stage {
        server,
        driver,
        ..stage
    };
    stage.create(1);
    let tls = match stage.is_grpc() {
        true => grpc::tls_keys(stage),
        false => "tls=true".to_owned(),
    };
    let signed = |key, secret| format!("{tls}, access_key={key}, secret_key={secret}");

    for keys in [
        tls.clone(),
        signed(ACCESS_KEY, "another-secret"),
        signed("nobody", SECRET_KEY),
    ] {
        let producer = stage.try_client("producer", stage.topic, &keys);
        let sent = producer.and_then(|it| it.run("send", "body=refused"));
        assert!(sent.is_err(), "{keys}: {sent:?}");
    }

    let keys = signed(ACCESS_KEY, SECRET_KEY);
    let (producer, consumer) = (stage.producer(&keys), stage.consumer(&keys));
    producer.send("body=signed, tag=t, property.région=süd");
    consumer.receive_only(["signed"]);
    producer.close();
    consumer.close();
}
