/* Socket addresses as people write them: 192.0.2.1:5000 or [2001:db8::1]:5000. */
#pragma once

#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <sys/socket.h>

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t length; /* 0 for no address */
};

static inline struct address with_port(struct address address, unsigned port)
{
    address.v4.sin_port = htons(port); /* at the same offset in both families */
    return address;
}

static inline struct address parse_address(const char *text)
{
    struct address address = { .v6 = { 0 } };
    char host[INET6_ADDRSTRLEN];
    unsigned port = 0;

    if (sscanf(text, "[%45[^]]]:%u", host, &port) == 2
        && inet_pton(AF_INET6, host, &address.v6.sin6_addr) == 1) {
        address.any.sa_family = AF_INET6;
        address.length = sizeof address.v6;
    } else if (sscanf(text, "%45[^:]:%u", host, &port) == 2
        && inet_pton(AF_INET, host, &address.v4.sin_addr) == 1) {
        address.any.sa_family = AF_INET;
        address.length = sizeof address.v4;
    }
    if (!address.length || port > 65535)
        errx(2, "%s is not ADDRESS:PORT or [ADDRESS]:PORT", text);
    return with_port(address, port);
}
