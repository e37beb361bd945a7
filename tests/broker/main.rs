//! The real binary, against raw frames and stock clients, with Apache's broker as the oracle.

mod access;
mod bad_input;
mod bench;
mod commands;
mod durability;
mod kinds;
mod load;
mod overload;
mod protocol;
mod start_up;
mod stock_clients;
mod store;
mod support;
