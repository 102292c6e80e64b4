import com.google.protobuf.ByteString;
import com.google.protobuf.Duration;
import com.google.protobuf.Message;
import com.google.protobuf.TextFormat;
import com.google.protobuf.UnknownFieldSet;
import com.google.protobuf.util.JsonFormat;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import onnx.Onnx.OperatorSetIdProto;
import onnx.Onnx.TensorShapeProto.Dimension;
import onnx.Onnx.TypeProto;
import org.apache.reef.io.network.proto.ReefNetworkGroupCommProtos.GroupCommMessage;
import org.apache.reef.io.network.proto.ReefNetworkGroupCommProtos.GroupMessageBody;
import tensorflow.Oldest;
import xla.Newest;

/**
 * Builds the messages that test_java.py builds. Writes them in every form to FOLDER/java, and
 * prints whether each file in FOLDER/python holds the same.
 */
public class Peer {
  static Path ours, theirs;

  public static void main(String[] arguments) throws IOException {
    ours = Files.createDirectory(Path.of(arguments[0], "java"));
    theirs = Path.of(arguments[0], "python");
    for (var entry : examples().entrySet()) {
      exchange(entry.getKey(), entry.getValue());
    }
    relayLog();
  }

  static Map<String, List<Message>> examples() {
    var all = new TreeMap<String, List<Message>>();
    all.put("opset", List.of(
        OperatorSetIdProto.newBuilder().setDomain("").setVersion(21).build(),
        OperatorSetIdProto.newBuilder().setDomain("ai.onnx.ml").setVersion(Long.MAX_VALUE).build(),
        OperatorSetIdProto.getDefaultInstance()));
    all.put("dimension", List.of(
        Dimension.newBuilder().setDimValue(0).build(),
        Dimension.newBuilder().setDimValue(-1).setDenotation("DATA_BATCH").build(),
        Dimension.newBuilder().setDimParam("l\u00e4nge \"\ud83d\udc1f\"\n").build(),
        Dimension.getDefaultInstance()));
    var inner = TypeProto.Map.newBuilder().setKeyType(7);
    inner.getValueTypeBuilder().getTensorTypeBuilder().setElemType(1).getShapeBuilder()
        .addDim(Dimension.newBuilder().setDimParam("n"));
    var outer = TypeProto.Map.newBuilder().setKeyType(8);
    outer.getValueTypeBuilder().getSequenceTypeBuilder().getElemTypeBuilder().setMapType(inner);
    all.put("map", List.of(inner.build(), outer.build()));
    all.put("old_cudnn", List.of(
        Oldest.CudnnVersion.newBuilder().setMajor(8).setMinor(9).setPatch(7).build()));
    all.put("new_cudnn", List.of(Newest.CudnnVersion.newBuilder()
        .setMajorVersion(9).setMinorVersion(10).setPatchVersion(1).build()));
    var log = Oldest.AutotuningLog.newBuilder().setDevicePciBusId("0:1").setBlasVersion("12");
    log.getCudnnVersionBuilder().setMajor(7);
    log.getComputeCapabilityBuilder().setMajor(8).setMinor(6);
    log.addResultsBuilder().setScratchBytes(1L << 40)
        .setRunTime(Duration.newBuilder().setSeconds(1).setNanos(500))
        .getConvBuilder().setAlgorithm(3).setTensorOpsEnabled(true);
    log.addResultsBuilder().getFailureBuilder().setMsg("off").setBufferAddress(64)
        .setKind(Oldest.AutotuneResult.FailureKind.WRONG_RESULT).getReferenceGemmBuilder();
    all.put("log", List.of(log.build()));
    byte[] everyByte = new byte[256];
    for (int i = 0; i < everyByte.length; i++) {
      everyByte[i] = (byte) i;
    }
    var group = new ArrayList<Message>();
    for (var type : GroupCommMessage.Type.values()) {
      group.add(GroupCommMessage.newBuilder().setType(type).setSrcid(type.name()).setDestid("")
          .setGroupname("all").setOperatorname("sum").setVersion(0).setSrcVersion(-type.getNumber())
          .addMsgs(GroupMessageBody.newBuilder().setData(ByteString.copyFrom(everyByte)))
          .addMsgs(GroupMessageBody.newBuilder().setData(ByteString.EMPTY)).build());
    }
    all.put("group", group);
    return all;
  }

  static void exchange(String name, List<Message> messages) throws IOException {
    var written = new ByteArrayOutputStream();
    var stream = new ByteArrayInputStream(Files.readAllBytes(theirs.resolve(name + ".stream")));
    boolean streamed = true;
    for (int i = 0; i < messages.size(); i++) {
      Message message = messages.get(i);
      String stem = name + "." + i;
      message.writeDelimitedTo(written);
      streamed &= message.equals(message.getParserForType().parseDelimitedFrom(stream));

      Files.write(ours.resolve(stem + ".binary"), message.toByteArray());
      byte[] data = Files.readAllBytes(theirs.resolve(stem + ".binary"));
      report(stem + ".binary", message.equals(message.getParserForType().parseFrom(data)));

      Files.writeString(ours.resolve(stem + ".text"), TextFormat.printer().printToString(message));
      var read = message.newBuilderForType();
      TextFormat.merge(Files.readString(theirs.resolve(stem + ".text")), read);
      report(stem + ".text", message.equals(read.build()));

      Files.writeString(ours.resolve(stem + ".json"), JsonFormat.printer().print(message));
      JsonFormat.parser().merge(Files.readString(theirs.resolve(stem + ".json")), read.clear());
      report(stem + ".json", message.equals(read.build()));

      var later = UnknownFieldSet.newBuilder()
          .addField(900, UnknownFieldSet.Field.newBuilder().addFixed32(7).build()).build();
      Files.write(ours.resolve(stem + ".later"),
          message.toBuilder().setUnknownFields(later).build().toByteArray());
    }
    Files.write(ours.resolve(name + ".stream"), written.toByteArray());
    report(name + ".stream", streamed && stream.available() == 0);
  }

  /** Reads shoal's own log, strictly and with the oldest schema, and writes it as a stream. */
  static void relayLog() throws IOException {
    var logs = TextFormat.parse(
        Files.readString(theirs.resolve("tuning.textproto")), Oldest.AutotuningLogs.class);
    try (var file = Files.newOutputStream(ours.resolve("tuning.pb"))) {
      for (var log : logs.getLogsList()) {
        log.writeDelimitedTo(file);
      }
    }
  }

  static void report(String file, boolean same) {
    System.out.println(file + " " + (same ? "same" : "different"));
  }
}
