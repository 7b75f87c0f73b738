//! The Millrace broker as a library: configuration, startup, shutdown, health and metrics.
