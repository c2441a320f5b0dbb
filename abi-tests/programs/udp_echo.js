// udp_echo.js serve PORT | ask PORT COUNT
const assert = require("assert");
const { once } = require("events");

const [role, port, count] = process.argv.slice(2);
const socket = require("dgram").createSocket("udp4");

async function roundTrip(message, ...destination) {
  socket.send(message, ...destination);
  const [reply] = await once(socket, "message");
  assert.equal(reply.toString(), message);
}

async function ask() {
  socket.connect(Number(port), "127.0.0.1");
  await once(socket, "connect");
  let echoed = 0;
  for (; echoed < count / 2; echoed++) await roundTrip(`connected ${echoed}`);
  socket.disconnect();
  for (; echoed < count; echoed++) await roundTrip(`addressed ${echoed}`, Number(port), "127.0.0.1");
  socket.close();
  console.log(`echoed=${echoed}`);
}

if (role === "serve") {
  socket.on("message", (message, peer) => socket.send(message, peer.port, peer.address));
  socket.bind(Number(port), () => console.log("ready"));
} else {
  ask();
}
