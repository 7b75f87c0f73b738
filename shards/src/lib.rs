//! What runs on each of Millrace's cores.
