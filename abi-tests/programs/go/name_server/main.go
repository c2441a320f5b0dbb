// Serves one name with github.com/miekg/dns, the library under CoreDNS.
package main

import (
	"fmt"
	"log"

	"github.com/miekg/dns"
)

func main() {
	record, err := dns.NewRR("gopher.test. 60 IN A 192.0.2.7")
	if err != nil {
		log.Fatal(err)
	}
	dns.HandleFunc("gopher.test.", func(client dns.ResponseWriter, question *dns.Msg) {
		answer := new(dns.Msg).SetReply(question)
		answer.Answer = []dns.RR{record}
		if err := client.WriteMsg(answer); err != nil {
			log.Fatal(err)
		}
	})
	server := dns.Server{Addr: ":5353", Net: "udp", NotifyStartedFunc: func() { fmt.Println("ready") }}
	log.Fatal(server.ListenAndServe())
}
