#!/usr/bin/env bash
# Builds one client's driver as DIRECTORY/driver, unless it is up to date. Safe to run in parallel.
# Exits 77, naming the tool, if the client's toolchain is absent.
set -euo pipefail

name=${1:?usage: install.sh CLIENT DIRECTORY}
sources=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${2:?usage: install.sh CLIENT DIRECTORY}"
home=$(cd "$2" && pwd)

# Prints a tool's version.
need() {
    "$@" 2>&1 && return
    echo "\`$*\` does not work" >&2
    exit 77
}

case $name in
    librdkafka | kafka-python | rocketmq-grpc-python) toolchain=$(need python3 -m pip --version) ;;
    kcat) toolchain=$(need kcat -V) ;;
    java | kafka-streams | kafka-configs | kafka-quotas | kafka-tools) toolchain=$(need javac -version && need command -v mvn) ;;
    rocketmq-java[45] | rocketmq-grpc-java | rocketmq-server) toolchain=$(need javac -version && need command -v mvn) ;;
    franz-go | kafka-go | rocketmq-go) toolchain=$(need go version) ;;
    kafkajs | rocketmq-grpc-node) toolchain=$(need node --version && need command -v npm) ;;
    *) echo "no such client: $name" >&2 && exit 2 ;;
esac

exec 9>"$home/lock"
flock 9
stamp=$(cat - "$sources"/{install.sh,lines.py} "$sources/$name"/* <<<"$toolchain$home" | cksum)
[ "$stamp" != "$(cat "$home/stamp" 2>/dev/null)" ] || exit 0
rm -rf "$home/stamp" "$home/build"
cp -rL "$sources/$name" "$home/build"
cd "$home/build"

case $name in
    librdkafka | kafka-python | rocketmq-grpc-python)
        cp "$sources/lines.py" .
        python3 -m pip install --quiet --no-deps --target . --requirement requirements.txt
        run=("$(python3 -c 'import sys; print(sys.executable)')" "$PWD/driver.py")
        ;;
    kcat) run=(bash "$PWD/driver.sh") ;;
    java | kafka-streams | kafka-configs | kafka-quotas | kafka-tools)
        mvn --quiet --batch-mode dependency:copy-dependencies
        javac -Xlint:all -Werror -cp 'lib/*' -d classes ./*.java
        run=(java -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 "-Djava.io.tmpdir=$PWD"
            -Dorg.slf4j.simpleLogger.defaultLogLevel=warn
            -Dorg.slf4j.simpleLogger.log.org.apache.kafka.clients.consumer.internals=info
            -cp "$PWD/classes:$PWD/lib/*" Driver)
        ;;
    franz-go | kafka-go)
        go build -buildvcs=false -o "$name" .
        run=("$PWD/$name")
        ;;
    rocketmq-java[45] | rocketmq-grpc-java | rocketmq-server)
        mvn --quiet --batch-mode dependency:copy-dependencies
        javac -J-XX:+UseSerialGC -J-XX:TieredStopAtLevel=1 -Xlint:all -Werror -cp 'lib/*' -d classes ./*.java
        run=(java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 "-Djava.io.tmpdir=$PWD"
            --add-opens=java.base/{java.nio,sun.nio.ch,jdk.internal.ref,jdk.internal.misc}"=ALL-UNNAMED"
            -cp "$PWD/classes:$PWD/lib/*" Driver)
        ;;
    rocketmq-go)
        go build -buildvcs=false -o "$name" .
        # shellcheck disable=SC2016 # The library reads HOME before the driver could set it.
        run=(sh -c 'HOME=$1 exec "$0"' "$PWD/$name")
        ;;
    kafkajs | rocketmq-grpc-node)
        npm ci --silent --omit=dev --ignore-scripts --no-audit
        run=(node "$PWD/driver.mjs")
        ;;
esac

# These read their surroundings before the driver could change them.
case $name in
    rocketmq-grpc-python | rocketmq-grpc-node)
        # shellcheck disable=SC2016 # The last argument is the driver's directory.
        run=(sh -c 'HOME=$2 GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=$2/trusted.pem no_grpc_proxy=127.0.0.0/8 exec "$0" "$1"' "${run[@]}")
        ;;
esac

printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${run[@]}")" >"$home/driver"
chmod +x "$home/driver"
echo "$stamp" >"$home/stamp"
