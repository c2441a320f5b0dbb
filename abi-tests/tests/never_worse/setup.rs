//! A server, its clients, and what stands between them.

use harness::{Host, NOBODY};

use crate::faults::filter;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Inbox,
    /// The clients belong to another user than the server.
    Door,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reader {
    Fast,
    /// Steady, at a third of the crowd's rate.
    Slow,
    /// Reads the crowd's port only when the run is over.
    Stuck,
    /// Its process is stopped for a while when the first datagrams come.
    Late,
}

/// One more client, of whose own datagrams nothing is required but their order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nuisance {
    /// Reads one reply in five.
    Slow,
    /// Reads no reply.
    Stuck,
    /// Asks for megabytes, and is stopped.
    Stopped,
    /// Asks four times as fast as the others, and reads half.
    Greedy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One packet in a hundred, each way.
    Loss,
    Firewall(Firewall),
    /// Both hosts have this MTU, and the path silently drops what is above 1,400 bytes.
    BlackHole {
        mtu: u32,
    },
    /// Another process gets the server host's discovery queries.
    Neighbour {
        is_stopped: bool,
    },
}

/// Admits UDP and no TCP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Firewall {
    pub action: &'static str,
    /// Where arriving packets are filtered.
    pub side: Side,
    /// It goes up once datagrams are flowing.
    pub is_late: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Server,
    Clients,
    Both,
}

impl Firewall {
    pub const ACTIONS: [&str; 3] = ["drop", "reject", "reject with tcp reset"];

    pub fn raise(self, clients: &Host, server: &Host) {
        for (host, spared) in [(clients, Side::Server), (server, Side::Clients)] {
            if self.side != spared {
                filter(host, &format!("meta l4proto tcp {}", self.action));
            }
        }
    }
}

pub const STYLES: [&str; 4] = ["blocking", "poll", "epoll", "eagain"];
pub const NUISANCES: [Nuisance; 4] =
    [Nuisance::Slow, Nuisance::Stuck, Nuisance::Stopped, Nuisance::Greedy];

/// Beside the crowd there is always a bystander, which asks and reads 100 times a second.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub link: Link,
    pub server_user: u32,
    pub client_user: u32,
    pub server_style: &'static str,
    pub client_style: &'static str,
    pub reader: Reader,
    /// Otherwise the server only collects.
    pub is_answered: bool,
    pub crowd: u64,
    /// Datagrams a second, from the whole crowd.
    pub rate: u64,
    pub size: u64,
    pub milliseconds: u64,
    pub nuisance: Option<Nuisance>,
    pub fault: Option<Fault>,
}

impl Setup {
    /// One client of an echo server, and nothing wrong.
    pub fn calm(link: Link) -> Self {
        Self {
            link,
            server_user: 0,
            client_user: if link == Link::Door { NOBODY } else { 0 },
            server_style: "blocking",
            client_style: "blocking",
            reader: Reader::Fast,
            is_answered: true,
            crowd: 1,
            rate: 500,
            size: 200,
            milliseconds: 1000,
            nuisance: None,
            fault: None,
        }
    }

    pub fn from_seed(seed: u64) -> Self {
        let mut dice = Dice(seed);
        let link = dice.pick([Link::Inbox, Link::Door, Link::Tcp, Link::Tcp]);
        let [server_user, client_user] = match link {
            Link::Inbox => dice.pick([[0, 0], [NOBODY, NOBODY], [NOBODY, 0]]),
            Link::Door => dice.pick([[0, NOBODY], [NOBODY, NOBODY - 1]]),
            Link::Tcp => dice.pick([[0, 0], [NOBODY, 0], [NOBODY - 1, NOBODY]]),
        };
        let firewall = Fault::Firewall(Firewall {
            action: dice.pick(Firewall::ACTIONS),
            side: dice.pick([Side::Server, Side::Clients, Side::Both]),
            is_late: dice.pick([false, true]),
        });
        let hole = Fault::BlackHole { mtu: dice.pick([1500, 9000]) };
        let neighbour = Fault::Neighbour { is_stopped: dice.pick([true, true, false]) };
        let fault = dice.pick([Fault::Loss, firewall, firewall, hole, neighbour]);
        let (fast, nuisance) = (Reader::Fast, Some(dice.pick(NUISANCES)));
        Self {
            link,
            server_user,
            client_user,
            server_style: dice.pick(STYLES),
            client_style: dice.pick(STYLES),
            reader: dice.pick([
                fast,
                fast,
                fast,
                fast,
                Reader::Slow,
                Reader::Slow,
                Reader::Stuck,
                Reader::Late,
            ]),
            is_answered: dice.pick([true, true, false]),
            crowd: dice.pick([1, 3, 12, 50]),
            rate: dice.pick([600, 3000]),
            size: dice.pick([64, 500, 1200]),
            // The longest outlasts the stall timeout.
            milliseconds: dice.pick([1000, 1000, 1000, 1000, 2800]),
            nuisance: dice.pick([None, nuisance, nuisance]),
            fault: dice
                .pick([None, Some(fault), Some(fault), Some(fault)])
                .filter(|_| link == Link::Tcp),
        }
    }

    pub fn is_firewalled(&self) -> bool {
        matches!(self.fault, Some(Fault::Firewall(_)))
    }
}

/// SplitMix64, so that a seed means the same for ever.
struct Dice(u64);

impl Dice {
    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        choices[((mixed ^ (mixed >> 31)) % N as u64) as usize]
    }
}
