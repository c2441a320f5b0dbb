/* Binds UDP port 5000 and never reads it. Built statically, so that it cannot be routed. */
#include <netinet/in.h>
#include <unistd.h>

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(5000)};
    if (bind(socket(AF_INET, SOCK_DGRAM, 0), (struct sockaddr *)&address, sizeof address) != 0)
        return 1;
    return pause();
}
