//! Waiting on several descriptors, of which some are routed sockets.

pub mod epoll;
pub mod poll;
pub mod recall;
