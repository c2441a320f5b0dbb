//! Asks the kernel what an endpoint needs to know, while the shard's lock is free.

use keelgram_proto::{Inquiry, Located};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, slow};

use crate::driver::Driver;
use crate::host::Process;
use crate::{Net, Sockets};

/// Other threads can go on bringing packets, and must not keep one thread in its call for ever.
const MAX_ROUNDS: usize = 1024;

/// What an endpoint has asked in one turn. The thread whose turn that was answers it.
pub struct Inquiries<S: Sockets> {
    net: &'static Net<S>,
    is_leaving: bool,
    list: Vec<Inquiry>,
}

impl<S: Sockets> Inquiries<S> {
    #[cold]
    pub fn answer_after_turn(driver: &mut Driver<S>) {
        let inquiries = Self::take(driver);
        slow::first_when_allowed(|| inquiries.answer());
    }

    fn take(driver: &mut Driver<S>) -> Self {
        let Process { net, is_leaving, .. } = *driver.endpoint.host();
        Self { net, is_leaving, list: driver.endpoint.take_inquiries() }
    }

    /// Also answers those that follow from them, or leaves the rest to the next poll.
    fn answer(self) {
        let mut next = Some(self);
        for round in 1..=MAX_ROUNDS {
            let Some(Self { net, is_leaving, list }) = next.take() else { return };
            let locate = |inquiry| net.sockets().locate(inquiry, is_leaving);
            let answers: Vec<_> = uncancellable(|| list.iter().map(locate).collect());
            let hand_over = |driver: &mut Driver<S>| {
                list.iter().zip(answers).for_each(|(it, located)| tell(driver, *it, located));
                driver.flush();
                next = driver.endpoint.has_inquiries().then(|| Self::take(driver));
                if round == MAX_ROUNDS {
                    next.take().into_iter().for_each(|rest| driver.ask_at_next_poll(rest.list));
                }
            };
            if net.with_driver(hand_over).is_none() {
                return fork_lock::when_free(move || Self { net, is_leaving, list }.answer());
            }
        }
    }
}

/// The socket may have left this shard since it was located. A query is then repeated by its asker.
fn tell<S: Sockets>(
    driver: &mut Driver<S>,
    inquiry: Inquiry,
    mut located: Located<S::InboundRoute, S::Socket>,
) {
    let host = driver.endpoint.host();
    if let Located::Here(inlet) = &located
        && (host.is_leaving || !host.net.sockets().serves(&inlet.socket))
    {
        located = Located::Relayed;
    }
    driver.endpoint.handle_located(inquiry, located);
}
