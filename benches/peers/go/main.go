// Command load publishes to NATS JetStream with its makers' client, as fast as it is answered.
//
// It makes a stream for each partition, loads them in turn, deletes them, and prints its result
// under the keys of `millrace bench --json`.
package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const patience = time.Minute

var (
	server     = flag.String("server", "", "HOST:PORT")
	size       = flag.Int("size", 100, "bytes in a message")
	inFlight   = flag.Int("in-flight", 1, "unanswered messages on each connection")
	producers  = flag.Int("producers", 1, "connections")
	partitions = flag.Int("partitions", 1, "streams")
	retained   = flag.Int64("retained", 1<<30, "bytes that the streams keep, in all")
	warmup     = flag.Duration("warmup", 0, "time before the measurement")
	duration   = flag.Duration("duration", time.Second, "time measured")
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func connect() jetstream.JetStream {
	connection, err := nats.Connect(*server, nats.NoReconnect())
	check(err)
	client, err := jetstream.New(connection, jetstream.WithDefaultTimeout(patience),
		jetstream.WithPublishAsyncMaxPending(*inFlight+1), jetstream.WithPublishAsyncTimeout(patience))
	check(err)
	return client
}

type request struct {
	sent  time.Time
	reply jetstream.PubAckFuture
}

// produce returns the latency of each message that was acknowledged between two times.
func produce(client jetstream.JetStream, subjects []string, next int, from, until time.Time) []time.Duration {
	value := make([]byte, *size)
	_, err := rand.Read(value)
	check(err)
	var latencies []time.Duration
	window := make(chan request, *inFlight)
	for now := time.Now(); now.Before(until) || len(window) > 0; {
		if now.Before(until) && len(window) < cap(window) {
			reply, err := client.PublishAsync(subjects[next%len(subjects)], value)
			check(err)
			window <- request{now, reply}
			next++
			continue
		}
		oldest := <-window
		select {
		case <-oldest.reply.Ok():
		case err := <-oldest.reply.Err():
			check(err)
		}
		if now = time.Now(); now.After(from) && now.Before(until) {
			latencies = append(latencies, now.Sub(oldest.sent))
		}
	}
	return latencies
}

func report(latencies []time.Duration) map[string]any {
	if len(latencies) == 0 {
		log.Fatal("nothing was acknowledged")
	}
	slices.Sort(latencies)
	at := func(percent int) float64 {
		return float64(latencies[len(latencies)*percent/100]) / float64(time.Microsecond)
	}
	rate := float64(len(latencies)) / duration.Seconds()
	return map[string]any{
		"records":              len(latencies),
		"records_per_second":   rate,
		"megabytes_per_second": rate * float64(*size) / 1e6,
		"ack_latency_us":       map[string]float64{"p50": at(50), "p99": at(99)},
	}
}

func main() {
	flag.Parse()
	clients := make([]jetstream.JetStream, *producers)
	for number := range clients {
		clients[number] = connect()
	}
	names := make([]string, *partitions)
	for number := range names {
		names[number] = fmt.Sprint("bench", number)
		stream := jetstream.StreamConfig{
			Name:     names[number],
			Storage:  jetstream.FileStorage,
			MaxBytes: *retained / int64(*partitions),
		}
		_, err := clients[0].CreateStream(context.Background(), stream)
		check(err)
	}

	from, results := time.Now().Add(*warmup), make(chan []time.Duration)
	for number, client := range clients {
		go func() { results <- produce(client, names, number, from, from.Add(*duration)) }()
	}
	var latencies []time.Duration
	for range clients {
		latencies = append(latencies, <-results...)
	}
	for _, name := range names {
		check(clients[0].DeleteStream(context.Background(), name))
	}
	check(json.NewEncoder(os.Stdout).Encode(report(latencies)))
}
