/* Queues datagrams on one socket and then reads them all, again and again.
 *
 *   port=N  depth=N  milliseconds=N
 */
#include "common.h"

int main(int argc, char **argv)
{
    char message[MESSAGE_BYTES] = { 0 };
    long depth = option(argv, "depth", 1000), total = 0, kib = resident_kib();
    struct sockaddr_in address = address_of("127.0.0.1", option(argv, "port", 5000));
    int receiver = udp_bound_to(address), sender = udp_socket();
    CHECK(connect(sender, (struct sockaddr *)&address, sizeof address));
    give_up_receiving_after(receiver, 1000);
    for (int i = 0; i < 100; i++) {
        CHECK(send(sender, message, sizeof message, 0));
        CHECK(recv(receiver, message, sizeof message, 0));
    }

    int64_t started = now(), end = started + option(argv, "milliseconds", 500) * 1000000;
    for (; now() < end; total += depth) {
        for (long i = 0; i < depth; i++)
            CHECK(send(sender, message, sizeof message, MSG_DONTWAIT));
        for (long i = 0; i < depth; i++)
            CHECK(recv(receiver, message, sizeof message, 0));
    }
    double each_us = (now() - started) / 1e3 / total;
    printf("{\"datagrams\": %ld, \"cpu_us\": %g, \"each_kib\": %g}\n", total, each_us,
           (double)(resident_kib() - kib) / depth);
}
