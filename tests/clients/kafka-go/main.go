// The driver for segmentio's kafka-go. See ../README.md.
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

	"github.com/segmentio/kafka-go"
)

var (
	ctx     = context.Background()
	brokers = strings.Split(os.Args[2], ",")
	logger  = kafka.LoggerFunc(log.Printf)
)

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

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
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

func report(messages []kafka.Message, err error) {
	for _, it := range messages {
		if err != nil {
			fmt.Printf("failed\t%d\t%v\n", it.WriterData, err)
		} else {
			fmt.Printf("ack\t%d\t%d\t%d\t%d\n", it.WriterData, it.Partition, it.Offset, time.Now().UnixMilli())
		}
	}
}

func produce(topic string) {
	writer := &kafka.Writer{
		Addr:  kafka.TCP(brokers...),
		Topic: topic,
		// By default it waits for no acknowledgement.
		RequiredAcks: kafka.RequireAll,
		Async:        true,
		Completion:   report,
		ErrorLogger:  logger,
	}
	for line, fields := range requests() {
		message := kafka.Message{
			Time:       time.UnixMilli(must(strconv.ParseInt(fields[0], 10, 64))),
			Key:        nullable(fields[1]),
			Value:      nullable(fields[2]),
			WriterData: line,
		}
		for header := range strings.SplitSeq(fields[3], ",") {
			if name, value, found := strings.Cut(header, "="); found {
				message.Headers = append(message.Headers, kafka.Header{Key: name, Value: []byte(value)})
			}
		}
		// This fails, with nothing sent, for as long as its last look at the topic did.
		for err := writer.WriteMessages(ctx, message); err != nil; err = writer.WriteMessages(ctx, message) {
			log.Print(err)
			time.Sleep(100 * time.Millisecond)
		}
	}
	check(writer.Close())
}

func consume(topic, group string) {
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: brokers, Topic: topic, GroupID: group, ErrorLogger: logger})
	running, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		must(io.Copy(io.Discard, os.Stdin))
	}()
	for running.Err() == nil {
		it, err := reader.FetchMessage(running)
		if err == nil {
			var headers []string
			for _, header := range it.Headers {
				headers = append(headers, header.Key+"="+string(header.Value))
			}
			fmt.Printf("record\t%d\t%d\t%d\t%s\t%s\t%s\n", it.Partition, it.Offset,
				it.Time.UnixMilli(), shown(it.Key), shown(it.Value), strings.Join(headers, ","))
			err = reader.CommitMessages(ctx, it)
		}
		if err != nil {
			log.Print(err)
		}
	}
	check(reader.Close())
}

func admin() {
	client := &kafka.Client{Addr: kafka.TCP(brokers...)}
	for _, words := range requests() {
		fields, err := answer(client, words)
		if refusal, ok := errors.AsType[kafka.Error](err); ok {
			fmt.Printf("refused\t%d\n", int(refusal))
		} else {
			fmt.Println(strings.Join(append([]string{"ok"}, must(fields, err)...), "\t"))
		}
	}
}

func answer(client *kafka.Client, words []string) (fields []string, err error) {
	number := func(value int) []string { return []string{strconv.Itoa(value)} }
	names := words[1:min(2, len(words))]
	switch words[0] {
	case "create":
		request := &kafka.CreateTopicsRequest{Topics: []kafka.TopicConfig{{
			Topic:             words[1],
			NumPartitions:     must(strconv.Atoi(words[2])),
			ReplicationFactor: -1,
			ConfigEntries:     []kafka.ConfigEntry{{ConfigName: words[3], ConfigValue: words[4]}},
		}}}
		return nil, must(client.CreateTopics(ctx, request)).Errors[words[1]]
	case "grow":
		count := int32(must(strconv.Atoi(words[2])))
		request := &kafka.CreatePartitionsRequest{Topics: []kafka.TopicPartitionsConfig{{Name: words[1], Count: count}}}
		return nil, must(client.CreatePartitions(ctx, request)).Errors[words[1]]
	case "delete":
		return nil, must(client.DeleteTopics(ctx, &kafka.DeleteTopicsRequest{Topics: names})).Errors[words[1]]
	case "set":
		request := &kafka.IncrementalAlterConfigsRequest{Resources: []kafka.IncrementalAlterConfigsRequestResource{{
			ResourceType: kafka.ResourceTypeTopic,
			ResourceName: words[1],
			Configs:      []kafka.IncrementalAlterConfigsRequestConfig{{Name: words[2], Value: words[3]}},
		}}}
		return nil, must(client.IncrementalAlterConfigs(ctx, request)).Resources[0].Error
	case "delete-group":
		return nil, must(client.DeleteGroups(ctx, &kafka.DeleteGroupsRequest{GroupIDs: names})).Errors[words[1]]
	case "topics":
		for _, topic := range must(client.Metadata(ctx, &kafka.MetadataRequest{})).Topics {
			fields = append(fields, topic.Name)
		}
		return fields, nil
	case "groups":
		listed := must(client.ListGroups(ctx, &kafka.ListGroupsRequest{}))
		for _, group := range listed.Groups {
			fields = append(fields, group.GroupID)
		}
		return fields, listed.Error
	case "partitions":
		topic := must(client.Metadata(ctx, &kafka.MetadataRequest{Topics: names})).Topics[0]
		return number(len(topic.Partitions)), topic.Error
	case "members":
		group := must(client.DescribeGroups(ctx, &kafka.DescribeGroupsRequest{GroupIDs: names})).Groups[0]
		return number(len(group.Members)), group.Error
	case "config":
		request := &kafka.DescribeConfigsRequest{Resources: []kafka.DescribeConfigRequestResource{{
			ResourceType: kafka.ResourceTypeTopic,
			ResourceName: words[1],
			ConfigNames:  words[2:],
		}}}
		topic := must(client.DescribeConfigs(ctx, request)).Resources[0]
		for _, config := range topic.ConfigEntries {
			fields = append(fields, config.ConfigValue)
		}
		return fields, topic.Error
	case "committed":
		offsets, sum := must(client.OffsetFetch(ctx, &kafka.OffsetFetchRequest{GroupID: words[1]})), 0
		for _, commit := range offsets.Topics[words[2]] {
			sum += int(commit.CommittedOffset)
		}
		return number(sum), offsets.Error
	}
	return nil, errors.New("no such command: " + words[0])
}
