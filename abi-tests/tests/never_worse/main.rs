//! With default settings, under load and through network faults, the library is never worse than
//! kernel UDP. The programs are `programs/workload.c`.

mod back_pressure;
mod comparison;
mod faults;
mod findings;
mod losses;
mod run;
mod seeded;
mod setup;
mod stepping_aside;
mod tcp_paths;

const PORTS: &str = "5000-5003";
