//! Who may read the metrics from another host. A scraper logs in as any client does, with the same
//! cache, delays and counters.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_broker::api::{METRICS_ACCESS, Names, Routing};
use millrace_state::cluster::{Address, ClientProtocol, Listener};

use super::connections::Connections;
use super::session::{ClientInfo, Session, Transport};

/// One request for the metrics.
pub struct Scraper {
    pub peer: SocketAddr,
    pub has_tls: bool,
    pub login: Option<ScraperLogin>,
}

/// What the request says of its user.
pub struct ScraperLogin {
    pub name: Vec<u8>,
    pub token: Vec<u8>,
}

/// What a scraper is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Everything,
    /// The node cannot tell who has the right to see names by now.
    WithoutNames,
    /// It gave no login, or a wrong one.
    LoginRequired,
    Forbidden,
}

impl Connections {
    /// A failed login returns after its delay.
    pub async fn admit_scraper(&self, scraper: Scraper) -> Admission {
        let transport = match scraper.has_tls {
            true => Transport::Tls,
            false => Transport::Plain,
        };
        // It is never redirected.
        let listener = Listener::of_broker(ClientProtocol::Wire, Address::default());
        let client = ClientInfo::new(scraper.peer, transport, Arc::new(listener));
        let session = Session::new(self.resources.clone(), client, Routing::Redirect);
        if let Some(login) = scraper.login.filter(|_| session.must_log_in()) {
            let permit = self.resources.budgets.small_frames.charge(0);
            session.log_in(&login.name, &login.token, &permit).await;
        }
        if session.must_log_in() {
            Admission::LoginRequired
        } else if session
            .caller
            .check(METRICS_ACCESS, Names::default)
            .is_err()
        {
            Admission::Forbidden
        } else if session.has_current_users() {
            Admission::Everything
        } else {
            Admission::WithoutNames
        }
    }
}
