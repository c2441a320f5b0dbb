import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedChannelException;
import java.nio.channels.DatagramChannel;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.util.concurrent.FutureTask;

/** UdpEcho serve PORT | ask PORT COUNT */
public class UdpEcho {
    public static void main(String[] arguments) throws Exception {
        SocketAddress server = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
        if (arguments[0].equals("serve")) {
            serve(server);
        } else {
            ask(server, Integer.parseInt(arguments[2]));
        }
    }

    /** The channel is in epoll before it has an address. */
    static void serve(SocketAddress address) throws IOException {
        DatagramChannel channel = DatagramChannel.open();
        Selector selector = Selector.open();
        channel.configureBlocking(false).register(selector, SelectionKey.OP_READ);
        selector.selectNow();
        channel.bind(address);
        System.out.println("ready");
        ByteBuffer buffer = ByteBuffer.allocate(100);
        while (true) {
            selector.select();
            selector.selectedKeys().clear();
            for (SocketAddress peer; (peer = channel.receive(buffer.clear())) != null; ) {
                channel.send(buffer.flip(), peer);
            }
        }
    }

    static void ask(SocketAddress server, int count) throws Exception {
        DatagramChannel channel = DatagramChannel.open().connect(server);
        ByteBuffer reply = ByteBuffer.allocate(100);
        for (int number = 0; number < count; number++) {
            if (number == count / 2) {
                channel.disconnect();
            }
            ByteBuffer message = ByteBuffer.wrap(("message " + number).getBytes());
            channel.send(message, server);
            if (!channel.receive(reply.clear()).equals(server) || !reply.flip().equals(message.flip())) {
                throw new IOException("no faithful echo of message " + number);
            }
        }
        closeUnderAReader(channel);
        System.out.println("echoed=" + count);
    }

    /** The runtime does this with dup2 and a signal. */
    static void closeUnderAReader(DatagramChannel channel) throws Exception {
        FutureTask<Boolean> reader = new FutureTask<>(() -> {
            try {
                channel.receive(ByteBuffer.allocate(100));
                return false;
            } catch (ClosedChannelException expected) {
                return true;
            }
        });
        new Thread(reader).start();
        Thread.sleep(200);
        channel.close();
        if (!reader.get()) {
            throw new IOException("the reader received something after the close");
        }
    }
}
