//! Enough HTTP for probes and scrapes.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

/// The status and body.
#[track_caller]
pub fn http_get(address: SocketAddr, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let response = std::io::read_to_string(stream).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    assert!(
        head.contains(&format!("Content-Length: {}\r\n", body.len())),
        "{head}"
    );
    (head[9..12].parse().unwrap(), body.into())
}

/// Sums the samples that match `name` or `name{label="value",...}`, which may have more labels.
pub fn metric_sum(scrape: &str, selector: &str) -> Option<f64> {
    fn split(series: &str) -> (&str, Vec<&str>) {
        match series.split_once('{') {
            Some((name, labels)) => (name, labels.trim_end_matches('}').split(',').collect()),
            None => (series, Vec::new()),
        }
    }
    let (wanted_name, wanted_labels) = split(selector);
    let samples = scrape.lines().filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = split(series);
        let matches = name == wanted_name && wanted_labels.iter().all(|l| labels.contains(l));
        matches.then(|| value.parse::<f64>().unwrap())
    });
    samples.reduce(|a, b| a + b)
}
