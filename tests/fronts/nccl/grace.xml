<!-- One GPU on a C2C link, and a NIC on the same CPU, as on GH200. -->
<system version="1">
  <cpu numaid="0" arch="arm64">
    <pci busid="0000:e0:00.0" class="0x030200" link_speed="16 GT/s" link_width="1">
      <gpu dev="0" sm="120"><c2c bw="44712" count="10"/></gpu>
    </pci>
    <pci busid="0000:f1:00.0" class="0x020700" link_speed="32 GT/s" link_width="16">
      <nic><net name="hushring-lo" speed="200000"/><net name="lo" speed="200000"/></nic>
    </pci>
  </cpu>
</system>
