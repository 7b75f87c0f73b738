// The driver for franz-go. See ../README.md.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

var ctx = context.Background()

func main() {
	switch os.Args[1] {
	case "produce":
		produce(os.Args[3])
	case "consume":
		consume(os.Args[3], os.Args[4])
	case "admin":
		admin()
	default:
		log.Fatal("no such mode: ", os.Args[1])
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func connect(options ...kgo.Opt) *kgo.Client {
	return must(kgo.NewClient(append(options,
		kgo.SeedBrokers(strings.Split(os.Args[2], ",")...),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)))...))
}

func requests() iter.Seq2[int, []string] {
	return func(yield func(int, []string) bool) {
		input := bufio.NewScanner(os.Stdin)
		for line := 0; input.Scan() && yield(line, strings.Split(input.Text(), "\t")); line++ {
		}
	}
}

func nullable(text string) []byte {
	if text == "NULL" {
		return nil
	}
	return []byte(text)
}

func shown(data []byte) string {
	if data == nil {
		return "NULL"
	}
	return string(data)
}

func produce(topic string) {
	client := connect()
	defer client.Close()
	for line, fields := range requests() {
		record := &kgo.Record{
			Topic:     topic,
			Timestamp: time.UnixMilli(must(strconv.ParseInt(fields[0], 10, 64))),
			Key:       nullable(fields[1]),
			Value:     nullable(fields[2]),
		}
		for header := range strings.SplitSeq(fields[3], ",") {
			if name, value, found := strings.Cut(header, "="); found {
				record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
			}
		}
		client.Produce(ctx, record, func(stored *kgo.Record, err error) {
			if err != nil {
				fmt.Printf("failed\t%d\t%v\n", line, err)
				return
			}
			fmt.Printf("ack\t%d\t%d\t%d\t%d\n", line, stored.Partition, stored.Offset, time.Now().UnixMilli())
		})
	}
	if err := client.Flush(ctx); err != nil {
		log.Fatal(err)
	}
}

func consume(topic, group string) {
	sayEach := func(how string, partitions map[string][]int32) {
		for _, partition := range partitions[topic] {
			fmt.Printf("%s\t%d\n", how, partition)
		}
	}
	assigned := func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
		sayEach("assigned", partitions)
	}
	// Setting this replaces the library's own, which commits.
	revoked := func(ctx context.Context, client *kgo.Client, partitions map[string][]int32) {
		if err := client.CommitUncommittedOffsets(ctx); err != nil {
			log.Print(err)
		}
		sayEach("revoked", partitions)
	}
	client := connect(kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group),
		kgo.OnPartitionsAssigned(assigned), kgo.OnPartitionsRevoked(revoked))
	defer client.Close()
	running, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		must(io.Copy(io.Discard, os.Stdin))
	}()
	for running.Err() == nil {
		fetches := client.PollFetches(running)
		fetches.EachError(func(_ string, partition int32, err error) {
			if _, lost := errors.AsType[*kgo.ErrDataLoss](err); lost {
				log.Fatal(err)
			}
			log.Print("partition ", partition, ": ", err)
		})
		fetches.EachRecord(func(it *kgo.Record) {
			var headers []string
			for _, header := range it.Headers {
				headers = append(headers, header.Key+"="+shown(header.Value))
			}
			fmt.Printf("record\t%d\t%d\t%d\t%s\t%s\t%s\n", it.Partition, it.Offset,
				it.Timestamp.UnixMilli(), shown(it.Key), shown(it.Value), strings.Join(headers, ","))
		})
	}
}

func admin() {
	client := kadm.NewClient(connect())
	defer client.Close()
	for _, words := range requests() {
		fields, err := answer(client, words)
		if refusal, ok := errors.AsType[*kerr.Error](err); ok {
			fmt.Printf("refused\t%d\n", refusal.Code)
		} else {
			fmt.Println(strings.Join(append([]string{"ok"}, must(fields, err)...), "\t"))
		}
	}
}

func answer(client *kadm.Client, words []string) ([]string, error) {
	number := func(value int) []string { return []string{strconv.Itoa(value)} }
	switch words[0] {
	case "create":
		count := int32(must(strconv.Atoi(words[2])))
		_, err := client.CreateTopic(ctx, count, -1, map[string]*string{words[3]: &words[4]}, words[1])
		return nil, err
	case "grow":
		return nil, must(client.UpdatePartitions(ctx, must(strconv.Atoi(words[2])), words[1])).Error()
	case "delete":
		_, err := client.DeleteTopic(ctx, words[1])
		return nil, err
	case "set":
		change := []kadm.AlterConfig{{Op: kadm.SetConfig, Name: words[2], Value: &words[3]}}
		return nil, must(client.AlterTopicConfigs(ctx, change, words[1]))[0].Err
	case "delete-group":
		_, err := client.DeleteGroup(ctx, words[1])
		return nil, err
	case "topics":
		return must(client.ListTopics(ctx)).Names(), nil
	case "groups":
		return must(client.ListGroups(ctx)).Groups(), nil
	case "partitions":
		topic := must(client.ListTopics(ctx, words[1]))[words[1]]
		return number(len(topic.Partitions)), topic.Err
	case "members":
		group := must(client.DescribeGroups(ctx, words[1]))[words[1]]
		return number(len(group.Members)), group.Err
	case "config":
		topic := must(client.DescribeTopicConfigs(ctx, words[1]))[0]
		for _, config := range topic.Configs {
			if config.Key == words[2] {
				return []string{config.MaybeValue()}, nil
			}
		}
		return nil, topic.Err
	case "committed":
		offsets, sum := must(client.FetchOffsets(ctx, words[1])), 0
		for _, commit := range offsets[words[2]] {
			sum += int(commit.At)
		}
		return number(sum), offsets.Error()
	}
	return nil, errors.New("no such command: " + words[0])
}
