//! The real binary, against raw frames and stock clients, with Apache's broker as the oracle.

mod bad_input;
mod commands;
mod durability;
mod kinds;
mod load;
mod protocol;
mod start_up;
mod stock_clients;
mod support;
