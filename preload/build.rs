mod sysroot;

fn main() {
    sysroot::link();
}
