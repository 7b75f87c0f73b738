// RocketMQ's Go client over remoting. ../rocketmq.md has the lines that it speaks.
package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

// The library's 3 s are too few on a busy machine. It waits this long even after a connection breaks.
const timeout = 25 * time.Second

type fields map[string]any

type command struct {
	id   string
	keys map[string]string
}

type client interface {
	Start() error
	Shutdown() error
}

var (
	clients sync.Map
	output  sync.Mutex
	oneLine = strings.NewReplacer("\n", `\n`, "\t", " ")
)

func main() {
	rlog.SetLogLevel("warn")
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<24)
	for lines.Scan() {
		words := strings.Split(lines.Text(), "\t")
		c := command{words[0], map[string]string{}}
		for _, pair := range words[2:] {
			key, value, _ := strings.Cut(pair, "=")
			c.keys[key] = value
		}
		go func() {
			if answer, err := c.run(words[1]); err != nil {
				c.say("failed", fields{"why": err})
			} else {
				c.say("ok", answer)
			}
		}()
	}
}

func (c command) say(kind string, said fields) {
	line := c.id + "\t" + kind
	for key, value := range said {
		line += "\t" + key + "=" + oneLine.Replace(fmt.Sprint(value))
	}
	output.Lock()
	defer output.Unlock()
	fmt.Println(line)
}

func (c command) run(verb string) (fields, error) {
	named, _ := clients.Load(c.keys["client"])
	switch verb {
	case "producer":
		return nil, c.start(c.producer(c.id))
	case "consumer":
		return nil, c.start(c.consumer())
	case "send":
		return c.send(named)
	case "close":
		return nil, named.(client).Shutdown()
	}
	return nil, fmt.Errorf("no command %s", verb)
}

func (c command) start(made client, err error) error {
	if err != nil {
		return err
	}
	clients.Store(c.id, made)
	return made.Start()
}

func (c command) nameServers() primitive.NsResolver {
	return primitive.NewPassthroughResolver(strings.Split(c.keys["address"], ";"))
}

func (c command) credentials() primitive.Credentials {
	return primitive.Credentials{AccessKey: c.keys["access_key"], SecretKey: c.keys["secret_key"]}
}

// Takes the queues in turn, as by default, unless a message has an order.
type selector struct{ inTurn, byHash producer.QueueSelector }

func (s selector) Select(message *primitive.Message, queues []*primitive.MessageQueue, last string) *primitive.MessageQueue {
	if message.GetShardingKey() != "" {
		return s.byHash.Select(message, queues, last)
	}
	return s.inTurn.Select(message, queues, last)
}

func (c command) producer(instance string) (client, error) {
	options := []producer.Option{
		producer.WithNsResolver(c.nameServers()),
		producer.WithCredentials(c.credentials()),
		producer.WithInstanceName(instance),
		producer.WithGroupName(c.keys["group"]),
		producer.WithSendMsgTimeout(timeout),
		producer.WithQueueSelector(selector{producer.NewRoundRobinQueueSelector(), producer.NewHashQueueSelector()}),
	}
	if c.keys["tls"] != "" {
		// This holds for every client of the process from now on.
		options = append(options, producer.WithTls(true))
	}
	if c.keys["check"] != "" {
		return rocketmq.NewTransactionProducer(c, options...)
	}
	return rocketmq.NewProducer(options...)
}

var verdicts = map[string]primitive.LocalTransactionState{
	"commit":   primitive.CommitMessageState,
	"rollback": primitive.RollbackMessageState,
	"unknown":  primitive.UnkonwnState,
}

func (c command) ExecuteLocalTransaction(message *primitive.Message) primitive.LocalTransactionState {
	return verdicts[message.GetProperty("half")]
}

func (c command) CheckLocalTransaction(message *primitive.MessageExt) primitive.LocalTransactionState {
	c.say("check", fields{"id": message.MsgId, "body": string(message.Body)})
	return verdicts[c.keys["check"]]
}

func (c command) message(body string) *primitive.Message {
	message := primitive.NewMessage(c.keys["topic"], []byte(body))
	for key, value := range c.keys {
		number, _ := strconv.Atoi(value)
		switch key {
		case "tag":
			message.WithTag(value)
		case "keys":
			message.WithKeys(strings.Fields(value))
		case "order":
			message.WithShardingKey(value)
		case "delay_level":
			message.WithDelayTimeLevel(number)
		case "deliver_at":
			message.WithDelayTimestamp(time.UnixMilli(int64(number)))
		case "half":
			message.WithProperty(key, value)
		default:
			if name, found := strings.CutPrefix(key, "property."); found {
				message.WithProperty(name, value)
			}
		}
	}
	return message
}

func (c command) send(named any) (fields, error) {
	ctx, message := context.Background(), c.message(c.keys["body"])
	if checkable, ok := named.(rocketmq.TransactionProducer); ok {
		result, err := checkable.SendMessageInTransaction(ctx, message)
		if err != nil {
			return nil, err
		}
		return receipt(result.SendResult, nil)
	}
	sender := named.(rocketmq.Producer)
	switch c.keys["mode"] {
	case "", "sync":
		return receipt(sender.SendSync(ctx, message))
	case "oneway":
		return nil, sender.SendOneWay(ctx, message)
	case "async":
		var answer fields
		done := make(chan error, 1)
		err := sender.SendAsync(ctx, func(_ context.Context, result *primitive.SendResult, err error) {
			answer, err = receipt(result, err)
			done <- err
		}, message)
		if err == nil {
			err = <-done
		}
		return answer, err
	case "batch":
		var batch []*primitive.Message
		for word := range strings.FieldsSeq(c.keys["body"]) {
			batch = append(batch, c.message(word))
		}
		return receipt(sender.SendSync(ctx, batch...))
	case "request":
		reply, err := sender.Request(ctx, time.Minute, message)
		if err != nil {
			return nil, err
		}
		return fields{"body": string(reply.Body)}, nil
	}
	return nil, fmt.Errorf("no mode %s", c.keys["mode"])
}

func receipt(result *primitive.SendResult, err error) (fields, error) {
	if err != nil {
		return nil, err
	}
	if result.Status != primitive.SendOK {
		return nil, fmt.Errorf("%v", result)
	}
	queue := result.MessageQueue.QueueId
	return fields{"id": result.MsgID, "offset_id": result.OffsetMsgID, "queue": queue, "offset": result.QueueOffset}, nil
}

func (c command) consumer() (client, error) {
	options := []consumer.Option{
		consumer.WithNsResolver(c.nameServers()),
		consumer.WithCredentials(c.credentials()),
		consumer.WithInstance(c.id),
		consumer.WithGroupName(c.keys["group"]),
		consumer.WithRebalanceLockInterval(time.Second),
		consumer.WithSuspendCurrentQueueTimeMillis(time.Second),
	}
	if c.keys["tls"] != "" {
		options = append(options, consumer.WithTls(true))
	}
	if c.keys["from"] == "" {
		options = append(options, consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	}
	if retries, err := strconv.Atoi(c.keys["retries"]); err == nil {
		options = append(options, consumer.WithMaxReconsumeTimes(int32(retries)))
	}
	switch c.keys["kind"] {
	case "", "push":
	case "orderly":
		options = append(options, consumer.WithConsumerOrder(true))
	case "broadcast":
		options = append(options, consumer.WithConsumerModel(consumer.BroadCasting))
	default:
		return nil, fmt.Errorf("no kind %s", c.keys["kind"])
	}
	var replies rocketmq.Producer
	if c.keys["reply"] != "" {
		made, err := c.producer(c.id + "-replies")
		if err == nil {
			err = made.Start()
		}
		if err != nil {
			return nil, err
		}
		replies = made.(rocketmq.Producer)
	}
	filter := consumer.MessageSelector{Type: consumer.TAG, Expression: c.keys["tags"]}
	if sql := c.keys["sql"]; sql != "" {
		filter = consumer.MessageSelector{Type: consumer.SQL92, Expression: sql}
	}
	made, err := rocketmq.NewPushConsumer(options...)
	if err != nil {
		return nil, err
	}
	return made, made.Subscribe(c.keys["topic"], filter, func(ctx context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		if c.handle(messages[0], replies) {
			return consumer.ConsumeSuccess, nil
		}
		if concurrent, ok := primitive.GetConcurrentlyCtx(ctx); ok {
			concurrent.DelayLevelWhenNextConsume = 1
			return consumer.ConsumeRetryLater, nil
		}
		return consumer.SuspendCurrentQueueAMoment, nil
	})
}

// Returns whether the message is to be acknowledged.
func (c command) handle(message *primitive.MessageExt, replies rocketmq.Producer) bool {
	body := string(message.Body)
	said := fields{
		"id": message.MsgId, "topic": message.Topic, "body": body,
		"tag": message.GetTags(), "keys": message.GetKeys(), "attempt": message.ReconsumeTimes + 1,
		"queue": message.Queue.QueueId, "offset": message.QueueOffset,
	}
	for name, value := range message.GetProperties() {
		said["property."+name] = value
	}
	c.say("message", said)
	if replies != nil {
		// The library can ask before its first heartbeat, and until then no reply finds the way.
		for err := c.reply(message, replies); err != nil; err = c.reply(message, replies) {
			fmt.Fprintln(os.Stderr, "could not reply:", err)
			time.Sleep(time.Second)
		}
	}
	return body != c.keys["fail"]
}

func (c command) reply(request *primitive.MessageExt, replies rocketmq.Producer) error {
	reply, err := consumer.CreateReplyMessage(request, nil)
	if err != nil {
		return err
	}
	// The library drops the body that it is given.
	reply.Body = append([]byte(c.keys["reply"]), request.Body...)
	_, err = receipt(replies.SendSync(context.Background(), reply))
	return err
}
