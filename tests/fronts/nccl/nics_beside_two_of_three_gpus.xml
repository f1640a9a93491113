<!-- One node. The way from GPU 1 to GPU 2 is faster through their NICs than through the CPU, so NCCL takes it. -->
<system version="1">
  <cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
    <pci busid="0000:e0:00.0" class="0x030200" link_speed="8 GT/s" link_width="16"/>
    <pci busid="0000:f0:00.0" class="0x060400" link_speed="8 GT/s" link_width="16">
      <pci busid="0000:e1:00.0" class="0x030200" link_speed="32 GT/s" link_width="16"/>
      <pci busid="0000:f1:00.0" class="0x020700" link_speed="32 GT/s" link_width="16">
        <nic><net name="hushring-lo" speed="400000"/></nic>
      </pci>
    </pci>
    <pci busid="0000:f2:00.0" class="0x060400" link_speed="8 GT/s" link_width="16">
      <pci busid="0000:e2:00.0" class="0x030200" link_speed="32 GT/s" link_width="16"/>
      <pci busid="0000:f3:00.0" class="0x020700" link_speed="32 GT/s" link_width="16">
        <nic><net name="hushring-lo/1" speed="400000"/></nic>
      </pci>
    </pci>
  </cpu>
</system>
